"""The exact tokens of one attempt.

Clients send text, and tokenising a reply's text need not give the ids that were sampled. So when a rendered prompt
begins with an earlier prompt and its reply, the recorded ids stand for that part, and only the rest is tokenised.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_core.gateway.chat_log import ChatLog
from skyrl_core.gateway.template import ChatTemplate, Message
from skyrl_core.trajectory import Branch, Reply, Turn

# Templates put this before a reply to turn thinking off, and leave it out of the history. It holds nothing.
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


@dataclass(frozen=True)
class _Exchange:
    """An answered request. Its prompt is kept as a digest, so memory grows with turns and not with their square."""

    prompt_length: int
    prompt_digest: bytes
    reply_text: str
    closed: bool
    branch: Branch
    turns: int
    """How many of the branch's turns it covers."""


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    parent: _Exchange | None
    reused: int
    """How many of the ids come from the parent."""
    prefix: str = ""
    """The start of the reply. `ids` end with it, and `text` does not."""


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _past_empty_thought(text: str, start: int) -> int:
    while empty := _EMPTY_THOUGHT.match(text, start):
        start = empty.end()
    return start


class TokenRecord:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._exchanges: list[_Exchange] = []
        self.branches: list[Branch] = []
        self.chat = ChatLog(template)

    def prompt(self, text: str, prefix: str = "") -> Prompt:
        for parent in sorted(self._exchanges, key=lambda e: (e.prompt_length, len(e.reply_text)), reverse=True):
            end = self._end_of(parent, text)
            if end is not None:
                ids = [i for turn in parent.branch[: parent.turns] for i in (*turn.context_ids, *turn.reply.token_ids)]
                return Prompt(text, ids + self._template.encode(text[end:] + prefix), parent, len(ids), prefix)
        return Prompt(text, self._template.encode(text + prefix), None, 0, prefix)

    def add(self, prompt: Prompt, reply: Reply, messages: Sequence[Message] = ()) -> str:
        """Records the reply, and returns its text. `messages` are those that the prompt was rendered from."""
        parent = prompt.parent
        if parent is not None and parent.turns == len(parent.branch):
            branch = parent.branch
            branch.append(Turn(prompt.ids[prompt.reused :], reply))
        else:
            # Earlier replies in this prompt are context here: they are trained in the branch that sampled them.
            branch = [Turn(prompt.ids, reply)]
            self.branches.append(branch)
        text, closed = self._template.reply_text(reply.token_ids)
        text, history = prompt.prefix + text, prompt.text
        if (opening := history.rfind("<think>")) >= 0 and _EMPTY_THOUGHT.fullmatch(history, opening):
            history = history[:opening]
        said = text[_past_empty_thought(text, 0) :]
        self._exchanges.append(_Exchange(len(history), _digest(history), said, closed, branch, len(branch)))
        # Clients know reasoning only by a tag at the very start, and some templates put that tag into the prompt.
        if opening >= 0 and prompt.text[opening:].rstrip() == "<think>":
            text = prompt.text[opening:] + text
        elif text.lstrip().startswith("<think>"):
            text = text.lstrip()
        self.chat.add(messages, text, branch)
        return text

    def _end_of(self, exchange: _Exchange, text: str) -> int | None:
        """Where the exchange ends in `text`, if `text` begins with it."""
        start = exchange.prompt_length
        if len(text) <= start or _digest(text[:start]) != exchange.prompt_digest:
            return None
        start = _past_empty_thought(text, start)
        if text.startswith(exchange.reply_text, start):
            end = start + len(exchange.reply_text)
        else:
            # Templates and clients trim and pad replies, above all around reasoning tags. That is the same history.
            end = start
            for character in "".join(exchange.reply_text.split()):
                while end < len(text) and text[end].isspace():
                    end += 1
                if not text.startswith(character, end):
                    return None
                end += 1
        if not exchange.closed:
            return end
        # The recorded ids end with the stop token, so the template's own must not be added again.
        closer = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self._template.stop_texts))})").match(text, end)
        return closer.end() if closer else None

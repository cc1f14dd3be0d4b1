"""The one tokeniser of a run, and its chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

# A Unicode noncharacter. `encode` never lets a token span it, and leaves it out.
_BREAK = "\ufdd0"


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_token_ids = set(stop_token_ids)
        self.stop_texts = [self.decode([token]) for token in stop_token_ids]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, messages: Sequence[Message], options: Mapping[str, Any], *, for_a_reply: bool = True) -> str:
        return self._tokenizer.apply_chat_template(
            [self._as_text(message) for message in messages],
            add_generation_prompt=for_a_reply,
            tokenize=False,
            **options,
        )

    def encode(self, text: str) -> list[int]:
        pieces = text.split(_BREAK)
        return [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]

    def reply_text(self, token_ids: Sequence[int]) -> tuple[str, bool]:
        """The text without its closing stop token, and whether it had one."""
        closed = token_ids[-1] in self._stop_token_ids
        return self.decode(token_ids[:-1] if closed else token_ids), closed

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _as_text(self, message: Message) -> Message:
        """Terminal output that spells a special token must not be able to end its message and open another."""
        if message["role"] == "assistant":
            return message
        return {**message, "content": self._special.sub(lambda m: m[0][0] + _BREAK + m[0][1:], message["content"])}

"""An engine that says what a test tells it to."""

import asyncio

from skyrl_core.trajectory import Reply


class ScriptedEngine:
    """A script's item is text (which gets a stop token), token ids, an exception, or None to hang. The last repeats."""

    def __init__(self, tokenizer, *script):
        self._tokenizer, self._script = tokenizer, script
        self.prompts, self.limits, self.replies, self.seeds = [], [], [], []
        self.hanging, self.cancelled = asyncio.Event(), asyncio.Event()

    async def __call__(self, prompt_ids, sampling, max_tokens, seed):
        item = self._script[min(len(self.prompts), len(self._script) - 1)]
        self.prompts.append(prompt_ids)
        self.limits.append(max_tokens)
        self.seeds.append(seed)
        if isinstance(item, Exception):
            raise item
        if item is None:
            self.hanging.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled.set()
        stop = self._tokenizer.eos_token_id
        ids = ([*self._tokenizer.encode(item), stop] if isinstance(item, str) else item)[:max_tokens]
        self.replies.append(ids)
        return Reply(ids, [-0.5] * len(ids), [3] * len(ids), None, "stop" if ids[-1] == stop else "length"), 0

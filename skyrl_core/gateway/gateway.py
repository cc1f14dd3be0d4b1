"""Turns an attempt's chat requests into engine requests, within the token budget, and records what was sampled."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

from skyrl_core.errors import ActorLostError
from skyrl_core.gateway.record import Prompt, TokenRecord
from skyrl_core.gateway.router import Router
from skyrl_core.gateway.template import ChatTemplate, Message
from skyrl_core.trajectory import Reply, Sampling

logger = logging.getLogger(__name__)

Generate = Callable[[list[int], Sampling, int, int], Awaitable[tuple[Reply, int]]]
"""An engine: (prompt ids, sampling, most tokens, seed) to the reply and the number of requests that it still has.

It raises `ActorLostError` if another engine should take the request.
"""

# A request that has seen this many engines die may be what kills them.
_MOST_LOST_ENGINES = 3
# The driver takes a dead engine off the list well within this time.
_AVOID_SEC = 5.0
_POLL_SEC = 0.25
# Sandboxes may as well start during a sync, unless it is this late.
_LATE_SYNC_SEC = 60.0

# No tokeniser has longer tokens, so a text beyond this many characters a token is refused without tokenising it.
_LONGEST_TOKEN = 256


class RequestError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Budget:
    context_window: int
    max_prompt_tokens: int
    max_reply_tokens: int


@dataclass(frozen=True)
class RequestOptions:
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    response_prefix: str | None = None
    max_tokens: int | None = None

    def over(self, defaults: "RequestOptions") -> "RequestOptions":
        return RequestOptions(
            {**defaults.template_variables, **self.template_variables},
            defaults.response_prefix if self.response_prefix is None else self.response_prefix,
            self.max_tokens or defaults.max_tokens,
        )


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str
    prompt_tokens: int
    reply_tokens: int


@dataclass
class Attempt:
    id: str
    """Unguessable, so it is also the attempt's credential."""
    group: str
    seed: str
    record: TokenRecord
    on_busy: Callable[[bool], None]
    """Told when it begins to wait for a reply, and when that ends."""
    engine: int | None = None
    requests: int = 0
    waiting: set[asyncio.Future] = field(default_factory=set)
    fault: str | None = None
    """Set while the latest request has failed through no fault of the model."""
    held_sec: float = 0.0
    """Time for which weight syncs and lost engines held its requests."""


class Gateway:
    def __init__(
        self,
        template: ChatTemplate,
        engines: Sequence[Generate | None],
        router: Router,
        sampling: Sampling,
        budget: Budget,
        defaults: RequestOptions | None = None,
    ) -> None:
        self._template, self._engines, self._router = template, engines, router
        self._sampling, self._budget, self._defaults = sampling, budget, defaults or RequestOptions()
        self._requests = [0] * len(engines)
        self._avoided_until = [0.0] * len(engines)
        self._held_total = 0.0
        self._held_since: float | None = None
        self.attempts: dict[str, Attempt] = {}

    @asynccontextmanager
    async def attempt(
        self, group: str, seed: str, on_busy: Callable[[bool], None] = lambda _: None
    ) -> AsyncIterator[Attempt]:
        """Once this ends, the attempt has no request in an engine and its record is final."""
        attempt = Attempt(secrets.token_urlsafe(16), group, seed, TokenRecord(self._template), on_busy)
        self.attempts[attempt.id] = attempt
        try:
            yield attempt
        finally:
            del self.attempts[attempt.id]
            if attempt.engine is not None:
                self._router.release(group, attempt.engine)
            for request in attempt.waiting:
                request.cancel()
            await asyncio.gather(*attempt.waiting, return_exceptions=True)

    def set_engines(self, engines: Sequence[Generate | None], held: bool) -> None:
        """None stands for an engine that is away. `held` says that they have stopped for a sync."""
        for index in [index for index, engine in enumerate(self._engines) if engine is None]:
            self._avoided_until[index] = 0.0  # what comes back is another engine
        self._engines = engines
        if held != (self._held_since is not None):
            self._held_total = self._held_clock()
            self._held_since = time.monotonic() if held else None

    async def until_serving(self) -> None:
        """An attempt that began without engines would only run out of time. The driver heals them, or ends the run."""
        while all(engine is None for engine in self._engines) or self._held_clock() - self._held_total > _LATE_SYNC_SEC:
            await asyncio.sleep(_POLL_SEC)

    def _held_clock(self) -> float:
        return self._held_total + (0.0 if self._held_since is None else time.monotonic() - self._held_since)

    def complete(
        self, attempt: Attempt, messages: Sequence[Message], options: RequestOptions
    ) -> asyncio.Task[Completion]:
        """Cancelling the task aborts the engine's request, and nothing is recorded."""
        task = asyncio.create_task(self._complete(attempt, messages, options.over(self._defaults)))
        attempt.waiting.add(task)
        task.add_done_callback(attempt.waiting.discard)
        return task

    async def _complete(self, attempt: Attempt, messages: Sequence[Message], options: RequestOptions) -> Completion:
        prompt = self._prompt(attempt, messages, options)
        room = min(self._budget.max_reply_tokens, self._budget.context_window - len(prompt.ids))
        reply = await self._generate(attempt, prompt.ids, min(room, options.max_tokens or room))
        text = attempt.record.add(prompt, reply, messages)
        return Completion(text, reply.finish_reason, len(prompt.ids), len(reply.token_ids))

    def _prompt(self, attempt: Attempt, messages: Sequence[Message], options: RequestOptions) -> Prompt:
        try:
            text = self._template.render(messages, options.template_variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(400, "invalid_request", f"The chat template refused the request: {error}") from error
        limit = min(self._budget.max_prompt_tokens, self._budget.context_window - 1)
        prefix = options.response_prefix or ""
        prompt = attempt.record.prompt(text, prefix) if len(text + prefix) <= limit * _LONGEST_TOKEN else None
        if prompt is None or len(prompt.ids) > limit:
            size = f"{len(prompt.ids)} tokens" if prompt else f"{len(text + prefix)} characters"
            # litellm and Harbor know an overflow by this wording, and retry any other.
            message = f"This model's maximum context length is {limit} tokens for a prompt, and this one has {size}."
            raise RequestError(400, "context_length_exceeded", message)
        return prompt

    async def _generate(self, attempt: Attempt, prompt_ids: list[int], max_tokens: int) -> Reply:
        seed = int.from_bytes(hashlib.sha256(f"{attempt.seed}/{attempt.requests}".encode()).digest()[:7])
        attempt.requests += 1
        attempt.on_busy(True)
        try:
            for _ in range(_MOST_LOST_ENGINES - 1):
                with suppress(ActorLostError):
                    return await self._ask_engine(attempt, prompt_ids, max_tokens, seed)
            return await self._ask_engine(attempt, prompt_ids, max_tokens, seed)
        except Exception as error:
            logger.exception("Engine %s failed a request", attempt.engine)
            attempt.fault = f"Engine {attempt.engine} failed: {error}"
            raise RequestError(500, "engine_error", f"Engine {attempt.engine} failed; see its log.") from error
        finally:
            attempt.on_busy(False)

    async def _ask_engine(self, attempt: Attempt, prompt_ids: list[int], max_tokens: int, seed: int) -> Reply:
        engine, generate = await self._engine_for(attempt)
        began, held_before, lost = time.monotonic(), self._held_clock(), False
        self._requests[engine] += 1
        try:
            reply, load = await generate(prompt_ids, self._sampling, max_tokens, seed)
        except ActorLostError:
            lost, self._avoided_until[engine] = True, time.monotonic() + _AVOID_SEC
            raise
        finally:
            self._requests[engine] -= 1
            attempt.held_sec += time.monotonic() - began if lost else self._held_clock() - held_before
        attempt.fault = None
        self._router.report(engine, load - self._requests[engine])
        return reply

    async def _engine_for(self, attempt: Attempt) -> tuple[int, Generate]:
        """Waits while there is none. The driver replaces engines, or ends the run."""
        while True:
            now = time.monotonic()
            absent = {i for i, engine in enumerate(self._engines) if engine is None or now < self._avoided_until[i]}
            if len(absent) < len(self._engines):
                break
            try:
                await asyncio.sleep(_POLL_SEC)
            finally:
                attempt.held_sec += time.monotonic() - now
        if attempt.engine is None or attempt.engine in absent:
            if attempt.engine is not None:
                self._router.release(attempt.group, attempt.engine)
            attempt.engine = self._router.assign(attempt.group, absent)
        return attempt.engine, cast(Generate, self._engines[attempt.engine])

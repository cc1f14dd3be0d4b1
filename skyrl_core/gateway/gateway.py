"""Turns an attempt's chat requests into engine requests, within the token budget, and records what was sampled."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from skyrl_core.gateway.record import Prompt, TokenRecord
from skyrl_core.gateway.router import Router
from skyrl_core.gateway.template import ChatTemplate, Message
from skyrl_core.trajectory import Reply, Sampling

logger = logging.getLogger(__name__)

Generate = Callable[[list[int], Sampling, int, int], Awaitable[tuple[Reply, int]]]
"""An engine: (prompt ids, sampling, most tokens, seed) to the reply and the number of requests that it still has."""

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
    engine: int | None = None
    requests: int = 0
    waiting: set[asyncio.Future] = field(default_factory=set)
    fault: str | None = None
    """Set while the latest request has failed through no fault of the model."""
    held_sec: float = 0.0
    """Time for which weight syncs held its requests."""


class Gateway:
    def __init__(
        self,
        template: ChatTemplate,
        engines: Sequence[Generate],
        router: Router,
        sampling: Sampling,
        budget: Budget,
        defaults: RequestOptions | None = None,
    ) -> None:
        self._template, self._engines, self._router = template, engines, router
        self._sampling, self._budget, self._defaults = sampling, budget, defaults or RequestOptions()
        self._requests = [0] * len(engines)
        self._held_total = 0.0
        self._held_since: float | None = None
        self.attempts: dict[str, Attempt] = {}

    @asynccontextmanager
    async def attempt(self, group: str, seed: str) -> AsyncIterator[Attempt]:
        """Once this ends, the attempt has no request in an engine and its record is final."""
        attempt = Attempt(secrets.token_urlsafe(16), group, seed, TokenRecord(self._template))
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

    def set_held(self, held: bool) -> None:
        """Tells the gateway that the engines have stopped for a sync, or have resumed."""
        self._held_total = self._held_clock()
        self._held_since = time.monotonic() if held else None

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
        return Completion(attempt.record.add(prompt, reply), reply.finish_reason, len(prompt.ids), len(reply.token_ids))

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
        if attempt.engine is None:
            attempt.engine = self._router.assign(attempt.group)
        engine, held_before = attempt.engine, self._held_clock()
        seed = int.from_bytes(hashlib.sha256(f"{attempt.seed}/{attempt.requests}".encode()).digest()[:7])
        attempt.requests += 1
        self._requests[engine] += 1
        try:
            reply, load = await self._engines[engine](prompt_ids, self._sampling, max_tokens, seed)
        except Exception as error:
            logger.exception("Engine %d failed a request", engine)
            attempt.fault = f"Engine {engine} failed: {error}"
            raise RequestError(500, "engine_error", f"Engine {engine} failed; see its log.") from error
        finally:
            self._requests[engine] -= 1
            attempt.held_sec += self._held_clock() - held_before
        attempt.fault = None
        self._router.report(engine, load - self._requests[engine])
        return reply

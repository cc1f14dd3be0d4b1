"""The gateway as an OpenAI chat-completions endpoint."""

import asyncio
import secrets
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from skyrl_core.gateway.gateway import Attempt, Completion, Gateway, RequestError, RequestOptions

MAX_BODY_BYTES = 32 * 2**20
_BACKLOG = 4096
# `apply_chat_template` would take these as its own arguments, and not as the template's variables.
_RESERVED_OPTIONS = {"chat_template", "continue_final_message", "tools", "documents"}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[TextPart] | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, str]:
        parts = self.content
        content = "".join(part.text for part in parts) if isinstance(parts, list) else parts or ""
        return self.model_dump(exclude_none=True) | {"content": content}


class ChatRequest(BaseModel):
    """Sampling fields are accepted and not read: the learner must know the distribution, so the config sets it."""

    model: str = ""
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    chat_template_kwargs: dict[str, Any] = {}
    response_prefix: str | None = None
    n: Literal[1] | None = None
    stream: Any = None
    stop: Any = None
    tools: Any = None


class _Server:
    """Runs on the caller's event loop."""

    def __init__(self, gateway: Gateway, route: str, listener: socket.socket) -> None:
        self._gateway = gateway
        app = FastAPI(openapi_url=None)
        app.add_api_route(route, self._respond, methods=["POST"])
        self._origin = "http://{}:{}".format(*listener.getsockname())
        # A keep-alive longer than any client's, or a request can meet a connection that is closing.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_keep_alive=3600, backlog=_BACKLOG
        )
        self._server = _EmbeddedServer(config)
        self.serving = asyncio.create_task(self._server.serve([listener]))

    async def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self.serving

    async def _respond(self, request: Request) -> JSONResponse:
        try:
            return JSONResponse(await self._answer(request))
        except RequestError as error:
            kind = "server_error" if error.status >= 500 else "invalid_request_error"
            return JSONResponse({"error": {"message": str(error), "type": kind, "code": error.code}}, error.status)

    async def _answer(self, request: Request) -> dict[str, Any]:
        raise NotImplementedError

    async def _complete(self, attempt: Attempt, chat: ChatRequest, request: Request) -> dict[str, Any]:
        messages = [message.for_template() for message in chat.messages]
        limit = chat.max_completion_tokens or chat.max_tokens
        work = self._gateway.complete(
            attempt, messages, RequestOptions(chat.chat_template_kwargs, chat.response_prefix, limit)
        )
        # A reply that no client receives must not be trained on. After the body, only a disconnect can arrive.
        disconnect = asyncio.ensure_future(request.receive())
        disconnect.add_done_callback(lambda _: work.cancel())
        await asyncio.wait([work])
        disconnect.cancel()
        if work.cancelled():
            raise RequestError(404, "attempt_ended", "The attempt ended before its reply was ready.")
        return _response(chat.model, work.result())


class GatewayServer(_Server):
    """For episodes, on loopback. Each attempt has a URL of its own."""

    def __init__(self, gateway: Gateway) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        super().__init__(gateway, "/{attempt_id}/v1/chat/completions", listener)

    def api_base(self, attempt: Attempt) -> str:
        return f"{self._origin}/{attempt.id}/v1"

    async def _answer(self, request: Request) -> dict[str, Any]:
        attempt = self._attempt(request)  # before reading a stranger's body
        try:
            chat = await _parse(request)
            return await self._complete(self._attempt(request), chat, request)
        except RequestError as error:
            if error.code == "invalid_request":
                attempt.fault = str(error)  # the agent's program wrote this request, not the model
            raise

    def _attempt(self, request: Request) -> Attempt:
        if attempt := self._gateway.attempts.get(request.path_params["attempt_id"]):
            return attempt
        raise RequestError(404, "attempt_ended", "No running attempt has this URL.")


class PolicyServer(_Server):
    """For whoever has the key and wants to talk to the current policy. Nothing that it samples is trained."""

    def __init__(self, gateway: Gateway, host: str, port: int) -> None:
        try:
            listener = socket.create_server((host, port))
        except OSError:  # jobs share nodes
            listener = socket.create_server((host, 0))
        super().__init__(gateway, "/v1/chat/completions", listener)
        self.base_url, self.api_key = f"{self._origin}/v1", secrets.token_urlsafe(24)

    async def _answer(self, request: Request) -> dict[str, Any]:
        offered = request.headers.get("authorization", "").encode()
        if not secrets.compare_digest(offered, f"Bearer {self.api_key}".encode()):
            raise RequestError(401, "invalid_api_key", "Use the api_key in the run's endpoint.json.")
        chat, name = await _parse(request), uuid.uuid4().hex
        async with self._gateway.attempt(name, seed=name) as attempt:
            return await self._complete(attempt, chat, request)


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the process that we run in


async def _parse(request: Request) -> ChatRequest:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(
                400, "context_length_exceeded", "Over the maximum context length: the body exceeds 32 MiB."
            )
    try:
        chat = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}" for fault in error.errors()[:5])
        raise RequestError(400, "invalid_request", "; ".join(faults)) from None
    unsupported = [name for name in ("stream", "stop", "tools") if getattr(chat, name)]
    unsupported += [f"chat_template_kwargs.{name}" for name in _RESERVED_OPTIONS & chat.chat_template_kwargs.keys()]
    if unsupported:
        raise RequestError(400, "invalid_request", f"The gateway does not support {', '.join(unsupported)}.")
    return chat


def _response(model: str, completion: Completion) -> dict[str, Any]:
    message = {"role": "assistant", "content": completion.text}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": completion.finish_reason}],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.reply_tokens,
            "total_tokens": completion.prompt_tokens + completion.reply_tokens,
        },
    }

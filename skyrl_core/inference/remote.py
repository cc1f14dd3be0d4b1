"""A vLLM server that somebody else runs, behind the methods of `Engine`."""

import asyncio
import base64
import io
import json
import os
import shlex
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from skyrl_core.errors import ActorLostError
from skyrl_core.inference import cpu
from skyrl_core.inference.engine import EngineSettings, ReplyParts, VersionSpan, answers_of, with_routing
from skyrl_core.inference.probe import PROBE_PROMPT, PROBE_SAMPLING, GenerationProbe
from skyrl_core.process import NO_PHONING_HOME, redirect_output
from skyrl_core.trajectory import Reply, Sampling
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.placement import Placement, SentTensor

_CONNECT_SEC = 30


def server_url(address: str) -> str:
    """Returns the base URL of a server that the user named as `host:port` or by a URL, with or without `/v1`."""
    return (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")


def server_command(settings: EngineSettings) -> str:
    """Returns the command that starts a server to suit this run, but for `--host` and `--port`."""
    variables = NO_PHONING_HOME | {"VLLM_SERVER_DEV_MODE": "1"}
    arguments = settings.loading_arguments() | settings.fixed_arguments()
    arguments["weight_transfer_config"] = {"backend": settings.transport}
    if settings.device == "cpu":
        variables |= cpu.ENVIRONMENT
        cache = settings.vllm_arguments["kv_cache_memory_bytes"]
        arguments |= {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": cache}
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), "vllm", "serve", settings.model_dir]
    for name, value in arguments.items():
        if value is not False:
            words.append(f"--{name.replace('_', '-')}")
        if not isinstance(value, bool):
            words.append(value if isinstance(value, str) else json.dumps(value))
    return shlex.join(words)


async def _answers(response: aiohttp.ClientResponse, streams: bool) -> AsyncIterator[dict[str, Any]]:
    """Yields the whole answer, or each event of a stream. One event can be longer than aiohttp lets a line be."""
    if not streams:
        yield json.loads(await response.read())
        return
    rest = b""
    async for data in response.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


class RemoteEngine:
    """An `Engine` whose vLLM is a running server, reached over HTTP."""

    def __init__(
        self, settings: EngineSettings, address: str, patience_sec: float = 0, log_file: Path | None = None
    ) -> None:
        if log_file:
            redirect_output(log_file)
        self._settings = settings
        self._url = server_url(address)
        self._requests = 0
        self._expected_by = time.monotonic() + patience_sec
        self._joined = False
        self._in_transfer = False
        self._probe = GenerationProbe(self._sample_one_token)

    async def start(self) -> None:
        """Waits up to `patience_sec` for the server to answer, checks its settings, and resets its weight version."""
        key = os.environ.get("VLLM_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Idle connections close before the server's five seconds, or a request could meet one that is closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SEC),  # a request may be held; the driver has deadlines
        )
        while time.monotonic() < self._expected_by:
            with suppress(RuntimeError):
                await self._call("GET", "health")
                if not (await self._call("GET", "is_paused"))["is_paused"]:  # a paused one would hold the request
                    await self._sample_one_token()
                break
            await asyncio.sleep(1)
        try:
            self._check((await self._call("POST", "collective_rpc", method="engine_arguments"))["results"][0])
        except RuntimeError as error:
            raise RuntimeError(f"{error}. Start it with: {server_command(self._settings)}") from None
        await self._call("POST", "update_weight_version", new_version="0")
        await self.leave_update()  # an earlier job may have died in one

    def _check(self, found: dict[str, Any]) -> None:
        """Refuses a server that samples or reports differently, which would corrupt the importance weights."""
        wanted = self._settings.fixed_arguments() | {"weight_transfer_backend": self._settings.transport}
        wanted |= {"data_parallel_size": 1, "pipeline_parallel_size": 1}
        wanted["max_model_len"] = max(wanted["max_model_len"], found["max_model_len"])
        if wrong := [f"{name}={found[name]} (needs {value})" for name, value in wanted.items() if found[name] != value]:
            raise RuntimeError(f"The server at {self._url} has {', '.join(wrong)}")

    async def _call(self, verb: str, route: str, **body: Any) -> Any:
        async with self._response(verb, route, body) as response:
            return json.loads(await response.text() or "null")

    @asynccontextmanager
    async def _response(self, verb: str, route: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(verb, f"{self._url}/{route}", json=body or None) as response:
                if response.ok:
                    yield response
                    return
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ActorLostError(f"The server at {self._url} does not answer: {error}") from None
        if response.status >= 500:
            if route == "health":
                raise ActorLostError(f"The server at {self._url} is not healthy")
            await self._call("GET", "health")  # a server outlives its engine for a moment
        raise RuntimeError(f"The server at {self._url} answers /{route} with {response.status}: {text[:300]}")

    async def _attempt(self, method: str, argument: dict[str, Any]) -> None:
        """Makes a call that an abort ends with an error, which must leave the server's processes in step."""
        answers_of((await self._call("POST", "collective_rpc", method="attempt", args=[method, argument]))["results"])

    async def _sample_one_token(self) -> None:
        arguments = self._settings.sampling_arguments(PROBE_SAMPLING, max_tokens=1, seed=0, ignore_stop=True)
        await self._call("POST", "inference/v1/generate", token_ids=PROBE_PROMPT, sampling_params=arguments)

    async def generate(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        max_tokens: int,
        seed: int,
        ignore_stop: bool = False,
        routing_start: int = 0,
    ) -> tuple[Reply, int]:
        """Returns a reply, and how many of our requests the server still has."""
        arguments = self._settings.sampling_arguments(sampling, max_tokens, seed, ignore_stop, routing_start)
        return await self._probe.guard(partial(self._generate, prompt_ids, arguments))

    async def _generate(self, prompt_ids: list[int], arguments: dict[str, Any]) -> tuple[Reply, int]:
        streams = self._settings.streams(arguments)
        body = {"token_ids": prompt_ids, "sampling_params": arguments, "stream": streams}
        parts = ReplyParts(self._settings.records_kept_sets)
        choice: dict[str, Any] = {}
        self._requests += 1
        try:
            async with self._response("POST", "inference/v1/generate", body) as response:
                async for answer in _answers(response, streams):
                    if "error" in answer:  # a stream has sent its status before it can fail
                        await self._call("GET", "health")
                        raise RuntimeError(f"The server at {self._url} broke off a reply: {str(answer)[:300]}")
                    (choice,) = answer["choices"]
                    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
                    parts.add(choice["token_ids"], logprobs, choice.get("sampling_mask"))
        finally:
            self._requests -= 1
        versions = choice.get("weight_versions") or []
        spans = [VersionSpan(span["version"], span["start"], span["end"]) for span in versions]
        reply = parts.finish(spans, choice.get("finish_reason"))
        if self._settings.records_routing:
            encoded = choice.get("routed_experts")
            ids = np.load(io.BytesIO(base64.b64decode(encoded))) if encoded else None
            reply = with_routing(reply, ids, len(prompt_ids), arguments["routed_experts_prompt_start"])
        return reply, self._requests

    async def pause(self) -> None:
        """Has the server hold every request, and drop its prefix cache."""
        await self._call("POST", "pause?mode=keep&clear_cache=true")

    async def resume(self) -> None:
        """Has the server go on with the held requests."""
        await self._call("POST", "resume")

    async def join_transfer(self, init_info: dict[str, Any]) -> None:
        """Has the server join the group over which the learner broadcasts weights."""
        self._joined = True
        self._in_transfer = True
        await self._attempt("init_weight_transfer_engine", init_info)

    async def start_update(self, abort_signal: AbortSignal) -> None:
        """Readies the server for new weights, and has it watch the abort signal."""
        self._in_transfer = True
        await self._call(
            "POST", "collective_rpc", method="watch_alarm", args=[abort_signal.file, str(abort_signal.seconds)]
        )
        await self._call("POST", "start_weight_update")

    async def receive_update(self, update_info: dict[str, Any]) -> None:
        """Has the server take the tensors that the learner is broadcasting."""
        await self._attempt("update_weights", update_info)

    async def finish_update(self, version: int) -> None:
        """Labels the weights that the server has received, and leaves the update."""
        await self._call("POST", "finish_weight_update", weight_version=str(version))
        await self.leave_update()

    async def leave_update(self) -> None:
        """Takes the server out of an update, finished or not. It stays paused."""
        await self._call("POST", "collective_rpc", method="leave_update")
        self._in_transfer = False

    async def tensor_layout(self, sent: list[SentTensor]) -> list[dict[str, Placement | None]]:
        """Returns, for each tensor-parallel process, where the sent tensors lie in each of its weights."""
        return (await self._call("POST", "collective_rpc", method="tensor_layout", args=[sent]))["results"]

    async def digests(self, placements: list[list[Placement]]) -> list[list[str]]:
        """Returns the digests of what the processes hold in these placements. Both are `[process][tensor]`."""
        return (await self._call("POST", "collective_rpc", method="digests", args=[placements]))["results"]

    async def statistics(self) -> dict[str, float]:
        """Returns nothing, since the server publishes its own at `/metrics`."""
        return {}

    async def ping(self) -> int:
        """Returns the number of our requests. It raises or hangs if the server is broken."""
        self._probe.check()
        await self._call("GET", "health")
        if not self._in_transfer:
            await self._call("POST", "collective_rpc", method="answer_ping")
        return self._requests

    async def close(self) -> None:
        """Leaves the server running, with the last weights."""
        try:
            if self._joined:
                await self._call("POST", "shutdown_weight_transfer_engine")
        finally:
            await self._session.close()

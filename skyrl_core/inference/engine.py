"""One vLLM engine. The job runs each as a Ray actor, and vLLM adds a child process for the model."""

import asyncio
import os
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_core.inference import cpu
from skyrl_core.process import redirect_output
from skyrl_core.trajectory import Reply, Sampling


@dataclass(frozen=True)
class EngineSettings:
    model_dir: str
    device: str
    dtype: str
    transport: str
    context_window: int
    records_kept_sets: bool
    stop_token_ids: list[int]
    vllm_arguments: dict[str, Any] = field(default_factory=dict)


class Engine:
    def __init__(self, settings: EngineSettings, host: str = "127.0.0.1", log_file: Path | None = None) -> None:
        if log_file:
            redirect_output(log_file)
        # vLLM reads these on import. Forking a process that has Ray's threads in it can deadlock.
        os.environ.update(VLLM_HOST_IP=host, VLLM_WORKER_MULTIPROC_METHOD="spawn")
        if settings.device == "cpu":
            os.environ.update(cpu.ENVIRONMENT)
        self._settings = settings
        self._requests = 0
        self._transfer_error: Exception | None = None

    async def start(self) -> None:
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        settings = self._settings
        arguments = dict(settings.vllm_arguments)
        if settings.device == "cpu":
            arguments |= {"block_size": 32, "enforce_eager": True}  # the smallest block, so that short prompts cache
        self._llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(
                model=settings.model_dir,
                dtype=settings.dtype,
                max_model_len=settings.context_window,
                generation_config="vllm",  # our config alone decides how to sample
                logprobs_mode="processed_logprobs",
                return_sampling_mask=settings.records_kept_sets,
                distributed_executor_backend="uni",
                weight_transfer_config=WeightTransferConfig(backend=settings.transport),
                worker_extension_cls="skyrl_core.inference.extension.WorkerExtension",
                **arguments,
            )
        )
        await self._llm.collective_rpc("exit_with_parent")
        await self._llm.update_weight_version("0")

    async def generate(
        self, prompt_ids: list[int], sampling: Sampling, max_tokens: int, seed: int, ignore_stop: bool = False
    ) -> tuple[Reply, int]:
        """Returns the reply, and how many requests the engine still has. A pause holds it; cancelling aborts it."""
        from vllm import SamplingParams, TokensPrompt
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_tokens=max_tokens,
            seed=seed,
            logprobs=0,
            detokenize=False,
            ignore_eos=True,
            stop_token_ids=[] if ignore_stop else self._settings.stop_token_ids,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._requests += 1
        try:
            stream = self._llm.generate(TokensPrompt(prompt_token_ids=prompt_ids), parameters, uuid.uuid4().hex)
            outputs = [output async for output in stream]
        finally:
            self._requests -= 1
        return _reply(outputs[-1].outputs[0], self._settings.records_kept_sets), self._requests

    async def pause(self) -> None:
        """Hold every request and drop the prefix cache. Running requests are recomputed under the next weights."""
        await self._llm.pause_generation(mode="keep", clear_cache=True)

    async def resume(self) -> None:
        await self._llm.resume_generation()

    async def join_transfer(self, init_info: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        await self._transfer(self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info=init_info)))

    async def start_update(self) -> None:
        await self._llm.start_weight_update()

    async def receive_update(self, update_info: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._transfer(self._llm.update_weights(WeightTransferUpdateRequest(update_info=update_info)))

    async def _transfer(self, step: Awaitable[None]) -> None:
        """The learner is blocked in a collective and cannot hear of a failure here, so `ping` reports it."""
        try:
            await step
        except Exception as error:
            self._transfer_error = error
            raise

    async def finish_update(self, version: int) -> None:
        await self._llm.finish_weight_update(weight_version=str(version))

    async def tensor_layout(self) -> dict[str, tuple[list[str], list[int]]]:
        return (await self._llm.collective_rpc("tensor_layout"))[0]

    async def digests(self, names: list[str]) -> list[str]:
        return (await self._llm.collective_rpc("digests", args=(names,)))[0]

    async def ping(self) -> int:
        """Raises if the model's process has died. Returns the number of requests in flight."""
        await self._llm.check_health()
        if self._transfer_error:
            raise RuntimeError(f"a weight transfer failed: {self._transfer_error}")
        return self._requests

    async def close(self) -> None:
        await asyncio.to_thread(self._llm.shutdown, 0)


def _reply(output: Any, with_kept_sets: bool) -> Reply:
    ids = list(output.token_ids)
    if output.finish_reason not in ("stop", "length") or not ids:
        raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r} after {len(ids)} tokens")
    logprobs = [scores[token].logprob for token, scores in zip(ids, output.logprobs, strict=True)]
    versions = [int(span.version) for span in output.weight_versions for _ in range(span.start, span.end)]
    kept = [list(row) for row in output.sampling_mask.token_ids] if with_kept_sets else None
    assert len(versions) == len(ids), "every token has a weight version"
    assert kept is None or all(token in row for token, row in zip(ids, kept, strict=True)), "a kept set has its token"
    return Reply(ids, logprobs, versions, kept, output.finish_reason)

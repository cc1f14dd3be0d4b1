"""One vLLM engine. The job runs each as a Ray actor, and vLLM adds a child process for the model."""

import asyncio
import math
import os
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from skyrl_core.errors import ActorLostError
from skyrl_core.inference import cpu
from skyrl_core.inference.kernels import keep_kernels_local
from skyrl_core.inference.shared_chunks import SharedChunks
from skyrl_core.kept_sets import MAX_LISTED, KeptSet, holds, kept_set
from skyrl_core.process import collect_less_often, point_gloo_at, redirect_output
from skyrl_core.routing import Routing
from skyrl_core.trajectory import Reply, Sampling
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.placement import Placement, SentTensor
from skyrl_core.weight_sync.transports import BACKEND_NAMES

if TYPE_CHECKING:
    import numpy as np

# vLLM reports kept sets only under a top-k, and takes one beyond the vocabulary as the whole vocabulary.
_ANY_VOCABULARY = 2**31 - 1
LOAD_FORMAT = "skyrl_core"
"""The name of our loader in vLLM."""


@dataclass(frozen=True)
class EngineSettings:
    """How to start an engine, and how to ask it for tokens."""

    model_dir: str
    device: str
    dtype: str
    transport: str
    """The back end of the weight transfer: `nccl`, `ipc` or `gloo`."""
    context_window: int
    records_kept_sets: bool
    """Whether vLLM reports each token's sampling mask."""
    stop_token_ids: list[int]
    stop_strings: tuple[str, ...] = ()
    """Only the run's own engines stop at these. The gateway cuts the replies of others."""
    vllm_arguments: dict[str, Any] = field(default_factory=dict)
    size: int = 1
    """The number of tensor-parallel processes."""
    exports_to_ray: bool = False
    """Whether vLLM's Prometheus metrics go to Ray's."""
    records_routing: bool = False
    """Whether vLLM reports the experts that it chose for each token."""
    sleeps: bool = False
    """Whether the engine gives up its GPU memory while the learner works."""
    startup_sec: float = 1800
    """The deadline on starting, which none of vLLM's own may undercut."""
    needs_tokenizer: bool = True
    """Whether vLLM may have to turn ids into text. If not, it saves the seconds that copying a tokeniser takes."""

    def loading_arguments(self) -> dict[str, Any]:
        """Returns the arguments with which vLLM reads the same files and the same config as the learner."""
        arguments = {"config_format": "hf", "tokenizer_mode": "hf", "load_format": LOAD_FORMAT}
        return arguments | {"hf_overrides": self.vllm_arguments.get("hf_overrides", {})}

    def all_arguments(self) -> dict[str, Any]:
        """Returns the arguments of an engine that the job runs itself."""
        arguments = self.loading_arguments() | self.vllm_arguments | self.fixed_arguments() | {"model": self.model_dir}
        if self.device == "cpu":
            arguments.setdefault("skip_tokenizer_init", not self.needs_tokenizer)
            # Only whole blocks are cached, and each sample of a group computes the rest of the prompt again.
            return {"block_size": 8} | arguments | {"enforce_eager": True}
        return arguments

    def engine_args(self) -> Any:
        """Returns vLLM's `AsyncEngineArgs` for an engine that the job runs itself."""
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig

        # An engine's processes wait in their groups for the one that is slowest to read the model.
        seconds = math.ceil(self.startup_sec)
        deadlines = {"distributed_timeout_seconds": seconds, "cpu_distributed_timeout_seconds": seconds}
        return AsyncEngineArgs(
            distributed_executor_backend="uni" if self.size == 1 else "mp",
            weight_transfer_config=WeightTransferConfig(backend=BACKEND_NAMES[self.transport]),
            **deadlines | self.all_arguments(),
        )

    def fixed_arguments(self) -> dict[str, Any]:
        """Returns the arguments of vLLM that training depends on, which win over `vllm_arguments`."""
        arguments = {
            "dtype": self.dtype,
            "max_model_len": self.context_window,
            "tensor_parallel_size": self.size,
            "generation_config": "vllm",  # our config alone decides how to sample
            "language_model_only": True,  # a sync brings no vision tower
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": self.records_kept_sets,
            "worker_extension_cls": "skyrl_core.inference.extension.WorkerExtension",
        }
        if self.records_routing:  # vLLM keeps the experts with its cached prefixes, and refuses to do without those
            arguments |= {"enable_return_routed_experts": True, "enable_prefix_caching": True}
        if self.sleeps:
            arguments["enable_sleep_mode"] = True
        return arguments

    def sampling_arguments(
        self, sampling: Sampling, max_tokens: int, seed: int, ignore_stop: bool, routing_start: int = 0
    ) -> dict[str, Any]:
        """Returns the arguments of vLLM's `SamplingParams` for one request."""
        if self.records_kept_sets and sampling.top_k <= 0:
            sampling = replace(sampling, top_k=_ANY_VOCABULARY)
        return asdict(sampling) | {
            "max_tokens": max_tokens,
            "seed": seed,
            "logprobs": 0,
            "detokenize": False,
            "ignore_eos": True,
            "stop_token_ids": [] if ignore_stop else self.stop_token_ids,
            "routed_experts_prompt_start": routing_start,
        }

    def streams(self, arguments: dict[str, Any]) -> bool:
        """Says whether a request with these arguments must be streamed, because its kept sets can be wide.

        As vLLM's lists, those of one whole reply could fill the memory.
        """
        return self.records_kept_sets and arguments["top_k"] > MAX_LISTED


@dataclass(frozen=True)
class Adapter:
    """One version of a LoRA adapter, in PEFT's format on disk."""

    folder: Path
    version: int

    def request(self) -> Any:
        """Returns the `LoRARequest` that selects this adapter. vLLM may read the folder again.

        It keeps adapters, and their prefix caches, apart by name and id.
        """
        from vllm.lora.request import LoRARequest

        return LoRARequest(f"version-{self.version}", self.version + 1, str(self.folder))


class Engine:
    """Samples token ids with their logprobs and weight versions, and takes new weights while it holds requests.

    A sync calls `pause`, `start_update`, `receive_update`, `finish_update` and `resume`, after one `join_transfer` for
    each new group of members. With LoRA it calls `load_adapter` and `use_adapter`, and nothing pauses. After `sleep`,
    either kind of sync begins with `wake_weights` and ends with `resume`.
    """

    def __init__(self, settings: EngineSettings, host: str = "127.0.0.1", log_file: Path | None = None) -> None:
        if log_file:
            redirect_output(log_file)
        point_gloo_at(host)
        collect_less_often()
        # vLLM reads these on import. Forking a process that has Ray's threads in it can deadlock.
        os.environ.update(VLLM_HOST_IP=host, VLLM_WORKER_MULTIPROC_METHOD="spawn")
        os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(math.ceil(settings.startup_sec)))
        if settings.device == "cpu":
            os.environ.update(cpu.ENVIRONMENT)
        else:
            keep_kernels_local()
        self._settings = settings
        self._requests = 0
        self._in_transfer = False
        self._asleep: list[str] = []  # the parts of its memory that it has given up, by vLLM's names
        self._shared_chunks = SharedChunks(settings.size, partial(self._attempt, "update_weights"))
        self._adapter: Adapter | None = None
        self._adapters_in_use: Counter[Adapter | None] = Counter()

    async def start(self, gpus: list[str] | None = None) -> int | None:
        """Starts vLLM, and returns its KV cache's size in tokens. `gpus` are other actors' devices, which it shares."""
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        from vllm.v1.engine.async_llm import AsyncLLM

        from skyrl_core.inference.statistics import Recorder

        settings = self._settings
        self._recorder = Recorder()
        loggers = [lambda *_, **__: self._recorder]
        if settings.exports_to_ray:
            from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger  # which brings Ray Serve and pandas

            loggers.append(RayPrometheusStatLogger)
        self._llm = AsyncLLM.from_engine_args(settings.engine_args(), stat_loggers=loggers)
        await self._llm.collective_rpc("exit_with_parent")
        await self._llm.update_weight_version("0")
        return self._llm.vllm_config.cache_config.kv_cache_size_tokens

    async def generate(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        max_tokens: int,
        seed: int,
        ignore_stop: bool = False,
        routing_start: int = 0,
    ) -> tuple[Reply, int]:
        """Returns the reply, and how many requests the engine still has. A pause holds it; cancelling aborts it.

        An engine that records its routing reports it from the prompt's position `routing_start` on.
        """
        arguments = self._settings.sampling_arguments(sampling, max_tokens, seed, ignore_stop, routing_start)
        if self._settings.stop_strings and not ignore_stop:
            arguments |= {"stop": list(self._settings.stop_strings), "detokenize": True, "skip_special_tokens": False}
        return await self._generate(prompt_ids, arguments, self._adapter), self._requests

    async def sample(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        max_tokens: int,
        seeds: list[int],
        stop: list[int | str],
        adapter: Adapter | None,
    ) -> list[Reply]:
        """Samples a reply for each seed, under this adapter. It ends with the first id or text in `stop`, included."""
        stop_texts = [text for text in stop if isinstance(text, str)]
        stopping = {
            "stop_token_ids": [token for token in stop if isinstance(token, int)],
            "stop": stop_texts,
            "detokenize": bool(stop_texts),
            "skip_special_tokens": False,
        }
        requests = []
        for seed in seeds:
            arguments = self._settings.sampling_arguments(sampling, max_tokens, seed, ignore_stop=False)
            requests.append(self._generate(prompt_ids, arguments | stopping, adapter))
        return await asyncio.gather(*requests)

    async def _generate(self, prompt_ids: list[int], arguments: dict[str, Any], adapter: Adapter | None) -> Reply:
        from vllm import SamplingParams, TokensPrompt
        from vllm.sampling_params import RequestOutputKind

        kind = RequestOutputKind.DELTA if self._settings.streams(arguments) else RequestOutputKind.FINAL_ONLY
        parameters = SamplingParams(**arguments, output_kind=kind)
        prompt = TokensPrompt(prompt_token_ids=prompt_ids)
        parts = ReplyParts(self._settings.records_kept_sets)
        self._requests += 1
        self._adapters_in_use[adapter] += 1
        try:
            stream = self._llm.generate(
                prompt, parameters, uuid.uuid4().hex, lora_request=adapter and adapter.request()
            )
            async for output in stream:
                (piece,) = output.outputs
                pairs = zip(piece.token_ids, piece.logprobs or [], strict=True)
                logprobs = [scores[token].logprob for token, scores in pairs]
                parts.add(piece.token_ids, logprobs, piece.sampling_mask.token_ids if piece.sampling_mask else None)
        except Exception as error:
            # Not vLLM's own class, which the caller would have to import.
            error_class = ActorLostError if self._llm.errored else RuntimeError
            raise error_class(f"{type(error).__name__}: {error}") from None
        finally:
            self._requests -= 1
            self._adapters_in_use -= Counter([adapter])
        spans = [VersionSpan(span.version, span.start, span.end) for span in piece.weight_versions or []]
        reply = parts.finish(spans, piece.finish_reason)
        if self._settings.records_routing:
            reply = with_routing(reply, piece.routed_experts, len(prompt_ids), parameters.routed_experts_prompt_start)
        return replace(reply, versions=[adapter.version] * len(reply.versions)) if adapter else reply

    async def load_adapter(self, folder: Path, version: int) -> list[list[str]]:
        """Loads an adapter, and returns the digests of what each tensor-parallel process would apply."""
        return await self._attempt("load_adapter", str(folder), version)

    async def use_adapter(self, folder: Path, version: int) -> list[Path]:
        """Applies this adapter to requests from now on. Returns the folders that are still in use, and must stay."""
        self._adapter = Adapter(folder, version)
        return [adapter.folder for adapter in (self._adapter, *self._adapters_in_use) if adapter]

    async def pause(self) -> None:
        """Holds every request and drops the prefix cache. Running requests are recomputed under the next weights."""
        if not self._asleep:
            await self._llm.pause_generation(mode="keep", clear_cache=True)

    async def sleep(self) -> None:
        """Pauses, and gives up the KV cache and the weights. Under LoRA, the host keeps those meanwhile."""
        if "weights" not in self._asleep:
            level = 1 if self._settings.vllm_arguments.get("enable_lora") else 2
            await self._llm.sleep(level, mode="keep")
            self._asleep = ["weights", "kv_cache"]

    async def wake_weights(self) -> None:
        """Takes back the memory of the weights, for a sync to fill, and stays paused."""
        if "weights" in self._asleep:
            await self._llm.wake_up(["weights"])
            self._asleep = ["kv_cache"]

    async def resume(self) -> None:
        """Lets the held requests go on, with a new KV cache if it has slept."""
        assert "weights" not in self._asleep, "only a sync brings the weights back"
        if self._asleep:
            await self._llm.wake_up(self._asleep)
            self._asleep = []
        await self._llm.resume_generation()

    async def join_transfer(self, init_info: dict[str, Any]) -> None:
        """Joins the group over which the learner broadcasts weights."""
        self._in_transfer = True
        await self._attempt("init_weight_transfer_engine", init_info)

    async def start_update(self, abort_signal: AbortSignal) -> None:
        """Prepares to receive weights, and starts to watch the abort signal."""
        self._in_transfer = True
        await self._llm.collective_rpc("watch_alarm", args=(abort_signal.file, abort_signal.seconds))
        await self._attempt("start_weight_update")

    async def receive_update(self, update_info: dict[str, Any]) -> None:
        """Receives the tensors that `update_info` lists, and returns when they are in the model."""
        await self._attempt("update_weights", update_info)

    async def receive_shared(self, process: int, chunk: dict[str, Any], abort_signal: AbortSignal) -> None:
        """Takes the chunk that a rank shares with one process, and returns when all processes have loaded theirs."""
        abort_signal.check()  # no other rank's chunk would come
        await self._shared_chunks.add(process, chunk)

    async def change_transport(self, transport: str) -> None:
        """Takes weights by this transport from the next `join_transfer` on."""
        await self._llm.collective_rpc("change_receiver", args=(BACKEND_NAMES[transport],))

    async def finish_update(self, version: int) -> None:
        """Ends an update that worked. Tokens sampled from now on carry this version."""
        await self._attempt("finish_weight_update")
        await self._llm.update_weight_version(str(version))
        await self.leave_update()

    async def leave_update(self) -> None:
        """Ends an update, finished or not, and stays paused. After an unfinished one, the weights are a mixture."""
        self._shared_chunks.abandon()
        await self._llm.collective_rpc("leave_update")
        self._in_transfer = False

    async def tensor_layout(self, sent: list[SentTensor]) -> list[dict[str, Placement | None]]:
        """Returns, for each tensor-parallel process, where the sent tensors lie in each of its weights."""
        return await self._llm.collective_rpc("tensor_layout", args=(sent,))

    async def digests(self, placements: list[list[Placement]]) -> list[list[str]]:
        """Returns the digests of what the processes hold in these placements. Both are `[process][tensor]`."""
        return await self._llm.collective_rpc("digests", args=(placements,))

    async def statistics(self) -> dict[str, float]:
        """Returns the engine's load and throughput since the last call."""
        return self._recorder.take()

    async def ping(self) -> int:
        """Raises if the model's process has died, and hangs if that does. Returns the number of requests."""
        await self._llm.check_health()
        if not self._in_transfer:  # which blocks that process, and has a deadline of its own
            await self._llm.collective_rpc("answer_ping")
        return self._requests

    async def close(self) -> None:
        """Shuts vLLM down, without waiting for requests."""
        await asyncio.to_thread(self._llm.shutdown, 0)

    async def _attempt(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method in every process, so that they stay in step if it fails."""
        return answers_of(await self._llm.collective_rpc("attempt", args=(method, *arguments)))


def answers_of(attempts: list[dict[str, Any]]) -> list[Any]:
    """Returns each process's answer to `WorkerExtension.attempt`, or raises the first one's error."""
    for attempt in attempts:
        if "error" in attempt:
            raise RuntimeError(attempt["error"])
    return [attempt["answer"] for attempt in attempts]


def with_routing(reply: Reply, ids: "np.ndarray | None", prompt_length: int, start: int) -> Reply:
    """Adds vLLM's `[positions, layers, top_k]` to a reply, or raises if it does not cover each token that was run."""
    positions = prompt_length + len(reply.token_ids) - 1 - start
    if ids is None or len(ids) != positions:
        raise RuntimeError(f"vLLM reported the experts of {0 if ids is None else len(ids)} tokens out of {positions}")
    return replace(reply, routing=Routing.from_array(ids, start))


class VersionSpan(NamedTuple):
    """A weight version as vLLM names it, and the range of a reply's tokens that it sampled."""

    version: str
    start: int
    end: int


class ReplyParts:
    """The tokens of a reply that have arrived so far."""

    def __init__(self, with_kept_sets: bool) -> None:
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._kept: list[KeptSet] | None = [] if with_kept_sets else None

    def add(self, ids: Sequence[int], logprobs: Sequence[float], kept: Sequence[Sequence[int]] | None) -> None:
        """Appends some tokens, with their kept sets in the compact stored form."""
        self._ids += ids
        self._logprobs += logprobs
        if self._kept is not None:
            self._kept += map(kept_set, kept or ())

    def finish(self, spans: Sequence[VersionSpan], finish_reason: str | None) -> Reply:
        """Returns the whole reply, or raises if vLLM aborted it or left something out."""
        ids = self._ids
        kept = self._kept
        if finish_reason not in ("stop", "length") or not ids:
            raise RuntimeError(f"vLLM ended a request with {finish_reason!r} after {len(ids)} tokens")
        versions = [int(version) for version, start, end in spans for _ in range(start, end)]
        assert len(versions) == len(self._logprobs) == len(ids), "every token has a weight version and a logprob"
        if kept is not None and (len(kept) != len(ids) or not all(map(holds, kept, ids))):
            raise RuntimeError("vLLM did not report, for every token, the set that it was sampled from")
        return Reply(token_ids=ids, logprobs=self._logprobs, versions=versions, kept=kept, finish_reason=finish_reason)

"""An inference engine as an actor, whether the job runs vLLM itself or uses a server, and the client of both."""

from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from skyrl_core.config.schema import Config
from skyrl_core.inference.engine import Engine, EngineSettings
from skyrl_core.inference.probe import PROBE_PROMPT, PROBE_SAMPLING, GenerationProbe
from skyrl_core.inference.remote import RemoteEngine
from skyrl_core.models.engine_config import config_changes
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import Layout
from skyrl_core.placement.setups import ADAPTERS_AT_ONCE
from skyrl_core.runtime.backend import ActorProcess
from skyrl_core.runtime.clients import ActorClient, remote
from skyrl_core.trajectory import Reply, Sampling
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.placement import Placement, SentTensor

_VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_PASSED_TO_VLLM = {
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enforce_eager",
}


class InferenceEngine(Protocol):
    """What the driver, the workers and the learner's rank 0 ask of every engine."""

    async def start(self) -> int | None:
        """Returns once the engine can generate, with the tokens that its KV cache holds if it knows that."""

    async def generate(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        max_tokens: int,
        seed: int,
        ignore_stop: bool = False,
        routing_start: int = 0,
    ) -> tuple[Reply, int]:
        """Returns a reply, and how many requests the engine still has. A pause holds it; cancelling aborts it."""

    async def pause(self) -> None:
        """Holds every request, and drops the prefix cache."""

    async def resume(self) -> None:
        """Goes on with the held requests."""

    async def join_transfer(self, init_info: dict[str, Any]) -> None:
        """Joins the group over which the learner broadcasts weights."""

    async def start_update(self, abort_signal: AbortSignal) -> None:
        """Gets ready for new weights."""

    async def receive_update(self, update_info: dict[str, Any]) -> None:
        """Takes the tensors that the learner is broadcasting."""

    async def finish_update(self, version: int) -> None:
        """Labels the weights that it has received."""

    async def leave_update(self) -> None:
        """Leaves an update, finished or not, and stays paused."""

    async def tensor_layout(self, sent: list[SentTensor]) -> list[dict[str, Placement | None]]:
        """Returns, for each tensor-parallel process, where the sent tensors lie in each of its weights."""

    async def digests(self, placements: list[list[Placement]]) -> list[list[str]]:
        """Returns the digests of what the processes hold in these placements. Both are `[process][tensor]`."""

    async def statistics(self) -> dict[str, float]:
        """Returns vLLM's statistics since the last call."""

    async def ping(self) -> int:
        """Returns the number of requests. It raises or hangs if the engine is broken."""

    async def close(self) -> None:
        """Ends the job's use of the engine."""


class EngineActor(Engine):
    """One of the job's own engines. It fails its pings once it can generate nothing."""

    def __init__(self, process: ActorProcess, settings: EngineSettings) -> None:
        super().__init__(settings, process.address(), process.log_file)
        self._probe = GenerationProbe(partial(super().generate, PROBE_PROMPT, PROBE_SAMPLING, 1, 0, True))

    async def generate(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        max_tokens: int,
        seed: int,
        ignore_stop: bool = False,
        routing_start: int = 0,
    ) -> tuple[Reply, int]:
        """Generates as `Engine` does, and lets the probe see whether that works."""
        request = partial(super().generate, prompt_ids, sampling, max_tokens, seed, ignore_stop, routing_start)
        return await self._probe.guard(request)

    async def ping(self) -> int:
        """Returns the number of requests, or raises if the probe has found that nothing can be generated."""
        self._probe.check()
        return await super().ping()


class RemoteEngineActor(RemoteEngine):
    """The actor that stands for a vLLM server which somebody else runs."""

    def __init__(self, process: ActorProcess, settings: EngineSettings, address: str, patience_sec: float) -> None:
        super().__init__(settings, address, patience_sec, process.log_file)


if TYPE_CHECKING:
    _BOTH_FOLLOW_THE_PROTOCOL: list[type[InferenceEngine]] = [EngineActor, RemoteEngineActor]


class EngineClient(ActorClient):
    """The driver's end of an engine of either kind."""

    start = remote(InferenceEngine.start)
    generate = remote(InferenceEngine.generate)
    pause = remote(InferenceEngine.pause)
    resume = remote(InferenceEngine.resume)
    leave_update = remote(InferenceEngine.leave_update)
    tensor_layout = remote(InferenceEngine.tensor_layout)
    digests = remote(InferenceEngine.digests)
    statistics = remote(InferenceEngine.statistics)
    ping = remote(InferenceEngine.ping)
    close = remote(InferenceEngine.close)

    # Only the job's own engines share GPUs and take adapters.
    start_on_gpus = remote(EngineActor.start)
    sleep = remote(EngineActor.sleep)
    wake_weights = remote(EngineActor.wake_weights)
    change_transport = remote(EngineActor.change_transport)
    load_adapter = remote(EngineActor.load_adapter)
    use_adapter = remote(EngineActor.use_adapter)
    sample = remote(EngineActor.sample, abortable=True)

    def _means_loss(self, cause: BaseException) -> bool:
        """An engine's actor outlives the process that holds its model, and then raises whatever vLLM does."""
        return True


def engine_settings(config: Config, model: ModelSource, layout: Layout) -> EngineSettings:
    """Returns the settings that each of the layout's engines starts with."""
    role = layout.roles.engines
    assert role, "the layout has engines"
    generator = config.generator
    arguments: dict[str, Any] = {}
    if rank := config.trainer.policy.model.lora.rank:
        max_rank = next(size for size in _VLLM_LORA_RANKS if size >= rank)
        arguments |= {"enable_lora": True, "max_lora_rank": max_rank, "max_loras": ADAPTERS_AT_ONCE}
        arguments["lora_target_modules"] = list(model.lora_targets)  # or vLLM would prepare the experts too
    arguments |= generator.model_dump(include=_PASSED_TO_VLLM)
    arguments |= generator.engine_init_kwargs.model_extra or {}
    arguments["enable_expert_parallel"] = generator.inference_engine_expert_parallel_size > 1
    if layout.device == "cuda":
        arguments["decode_context_parallel_size"] = config.engine_decode_context_size
    arguments |= role.vllm_arguments
    arguments |= {"kv_cache_memory_bytes": layout.kv_cache_bytes, "hf_overrides": config_changes(model)}
    return EngineSettings(
        model_dir=model.folder,
        device=layout.device,
        dtype=layout.engine_dtype,
        transport=layout.transport,
        context_window=model.context_window,
        records_kept_sets=role.records_kept_sets,
        stop_token_ids=sorted({*model.stop_token_ids, *(generator.sampling_params.stop_token_ids or ())}),
        stop_strings=model.chat_options.stop_strings,
        vllm_arguments=arguments,
        size=role.size,
        exports_to_ray=generator.enable_ray_prometheus_stats,
        records_routing=role.records_routing,
        needs_tokenizer=_needs_tokenizer(config, model, layout),
        sleeps=layout.engines_sleep,
        startup_sec=config.trainer.timeouts.startup_sec,
    )


def _needs_tokenizer(config: Config, model: ModelSource, layout: Layout) -> bool:
    """A gateway needs text only for stop strings. Other clients, processors and extra arguments may need more."""
    serves_gateways = layout.roles.rollout_workers > 0
    own_arguments = config.generator.engine_init_kwargs.model_extra
    return bool(not serves_gateways or model.chat_options.stop_strings or model.is_multimodal or own_arguments)

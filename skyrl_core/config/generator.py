"""The `generator` settings."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skyrl_core.config.base import Fraction, Section
from skyrl_core.config.conditions import (
    ALSO_IN_FINE_TUNING,
    LIMITED_BY_GATEWAY,
    NEEDS_GPU,
    NEEDS_VALIDATION,
)
from skyrl_core.config.markers import (
    LEAVES_TRAINING_ALONE,
    NeverUsed,
    OnlyValue,
    Unsupported,
    UnusedIf,
    UsedDespite,
    needs,
)
from skyrl_core.trajectory import Sampling

MAX_REQUESTS_PER_ATTEMPT = 2048

_FOR_LOCAL_ENGINES = UnusedIf(
    "the servers have their own settings and statistics",
    lambda run: not run.section.run_engines_locally,
    when="run_engines_locally is off",
)
_ALSO_FOR_REMOTE_ENGINES = UsedDespite(_FOR_LOCAL_ENGINES)
_FOR_REMOTE_ENGINES = UnusedIf("the run starts its own engines", lambda run: run.section.run_engines_locally)
_NOT_WITH_REPLAY = UnusedIf(
    "vLLM cannot combine it with moe_router_replay, which is kept because it changes what is learnt",
    lambda run: run.config.replays_routing,
    when="moe_router_replay is on",
)
_NOT_OFF_WITH_REPLAY = UnusedIf(
    "vLLM needs its prefix cache for moe_router_replay",
    lambda run: run.config.replays_routing and not run.section.enable_prefix_caching,
    when="it is false and moe_router_replay is on",
)
_ALWAYS_ASYNCHRONOUS = NeverUsed("engines are always asynchronous")
_AGENT_RUNS_TURNS = NeverUsed("the agent runs its own turns")


class SamplingParams(Section):
    """How the engines sample in training, and in evaluation unless `eval_sampling_params` says otherwise."""

    max_generate_length: PositiveInt = 1024
    """One reply has at most this many tokens."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The engines sample at this temperature, whatever a request asks for, as with `top_p` and `top_k`."""
    top_p: Fraction = 1.0
    """Sampling keeps the likeliest tokens, up to this total probability."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Sampling keeps this many of the likeliest tokens. -1 or 0 keeps all."""
    stop: list[Annotated[str, Field(min_length=1)]] | None = None
    """Every reply ends with the first of these strings, which is trained and stays in its text."""
    stop_token_ids: Annotated[list[NonNegativeInt] | None, ALSO_IN_FINE_TUNING] = None
    """A reply also ends at these tokens, beside the model's own and those with which its template ends a turn."""
    min_p: Annotated[float, OnlyValue(0)] = 0.0
    repetition_penalty: Annotated[float, OnlyValue(1)] = 1.0
    logprobs: Annotated[int | None, NeverUsed("logprobs are always recorded")] = None

    @property
    def sampling(self) -> Sampling:
        """The settings that define the distribution, which the engines and the learner must agree on."""
        return Sampling(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)


class EvalSamplingParams(Section):
    """What an evaluation does otherwise than `sampling_params` says."""

    max_generate_length: PositiveInt | None = None
    """In evaluation, one reply has at most this many tokens. Null means as in training."""
    temperature: NonNegativeFloat | None = None
    """Evaluation samples at this temperature, where 0 takes the likeliest token. Null means as in training."""
    top_p: Fraction | None = None
    """Evaluation keeps the likeliest tokens, up to this total probability. Null means as in training."""
    top_k: Annotated[int, Field(ge=-1)] | None = None
    """Evaluation keeps this many of the likeliest tokens. Null means as in training."""

    def applied_to(self, training: SamplingParams) -> SamplingParams:
        """Returns training's parameters with these in their place."""
        changes = self.model_dump(exclude_none=True)
        if self.temperature == 0:  # an engine that records kept sets needs a distribution to record
            changes |= {"temperature": 1.0, "top_k": 1}
        return training.model_copy(update=changes)


class EngineInitKwargs(Section):
    """The arguments of vLLM's engine. Any key beyond these is passed on as it is."""

    model_config = ConfigDict(extra="allow")

    max_model_len: Annotated[Annotated[int, Field(ge=32)] | None, ALSO_IN_FINE_TUNING, _ALSO_FOR_REMOTE_ENGINES] = None
    """The context window has this many tokens. Null takes the model's own."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """Each engine's KV cache has this size.

    Null leaves it to `gpu_memory_utilization`, or on a CPU takes 512 MiB or two windows.
    """
    custom_chat_template_chat_completion_path: Annotated[str | None, ALSO_IN_FINE_TUNING, _ALSO_FOR_REMOTE_ENGINES] = (
        None
    )
    """This Jinja file replaces the model's chat template. `chat_templates/NAME` finds a shipped one from anywhere."""
    hf_overrides: Annotated[dict[str, Any], ALSO_IN_FINE_TUNING, _ALSO_FOR_REMOTE_ENGINES] = {}
    """Only `rope_scaling` may be overridden here, and it means the same as `trainer.rope_scaling`."""
    decode_context_parallel_size: Annotated[PositiveInt, NEEDS_GPU, _NOT_WITH_REPLAY, LEAVES_TRAINING_ALONE] = 1
    """This means the same as `generator.inference_engine_decode_context_parallel_size`."""
    enable_return_routed_experts: Annotated[
        bool, NeverUsed("the engines record their experts exactly when moe_router_replay is on"), LEAVES_TRAINING_ALONE
    ] = False


class Generator(Section):
    """The inference engines, and the rollout workers that call them."""

    backend: Annotated[str, OnlyValue("vllm")] = "vllm"
    model_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "bfloat16"
    """The engines compute in this dtype. `auto` is bfloat16 on GPUs and float32 on CPUs."""
    num_inference_engines: PositiveInt = 1
    """The run samples from this many vLLM engines."""
    inference_engine_tensor_parallel_size: PositiveInt = 4
    """Each engine has this many GPUs, all on one node. Without GPUs, it has this many processes."""
    inference_engine_data_parallel_size: Annotated[PositiveInt, LEAVES_TRAINING_ALONE] = 1
    """This multiplies each engine's number of GPUs, all of which serve as tensor-parallel ranks."""
    inference_engine_pipeline_parallel_size: Annotated[PositiveInt, LEAVES_TRAINING_ALONE] = 1
    """This multiplies each engine's number of GPUs. They form no pipeline, and all serve as tensor-parallel ranks."""
    inference_engine_expert_parallel_size: Annotated[PositiveInt, _FOR_LOCAL_ENGINES, LEAVES_TRAINING_ALONE] = 1
    """Above 1, each of an engine's GPUs holds whole experts. It must then be the tensor size times the data size."""
    inference_engine_decode_context_parallel_size: Annotated[
        PositiveInt, _FOR_LOCAL_ENGINES, NEEDS_GPU, _NOT_WITH_REPLAY, LEAVES_TRAINING_ALONE
    ] = 1
    """This many of an engine's GPUs [divide each sequence's KV cache](models.md#engines). It takes no more GPUs."""
    inference_engine_mp_backend: Annotated[
        bool, NeverUsed("an engine lies on one node, and starts its own processes there"), LEAVES_TRAINING_ALONE
    ] = False
    num_rollout_workers: PositiveInt = 4
    """This many processes play episodes, each with its own gateway."""
    n_samples_per_prompt: PositiveInt = 5
    """A training group has this many episodes of one task."""
    eval_n_samples_per_prompt: Annotated[PositiveInt, NEEDS_VALIDATION] = 1
    """An evaluation plays this many episodes of each validation task."""
    max_requests_per_attempt: PositiveInt = MAX_REQUESTS_PER_ATTEMPT
    """The gateway [answers](agents.md#limits-on-requests) at most this many requests of one try at an episode."""
    sampling_params: SamplingParams = SamplingParams()
    keep_earlier_reasoning: Annotated[bool, ALSO_IN_FINE_TUNING] = False
    """Earlier replies stay in the context with their reasoning, even if the template or the agent would drop it.

    An episode is then one sequence. A chat with tools always is.
    """
    eval_sampling_params: Annotated[EvalSamplingParams, NEEDS_VALIDATION, LEAVES_TRAINING_ALONE] = EvalSamplingParams()
    engine_init_kwargs: Annotated[EngineInitKwargs, _FOR_LOCAL_ENGINES] = EngineInitKwargs()
    weight_sync_backend: Annotated[Literal["nccl", "gloo"], NEEDS_GPU] = "nccl"
    """Weights reach the engines over `nccl` or `gloo`. On shared GPUs `nccl` means CUDA IPC. CPUs always use gloo."""
    gpu_memory_utilization: Annotated[Fraction, _FOR_LOCAL_ENGINES, NEEDS_GPU] = 0.8
    """vLLM takes this share of each GPU's memory."""
    max_num_seqs: Annotated[PositiveInt, _FOR_LOCAL_ENGINES] = 1024
    """A vLLM engine runs at most this many sequences at once."""
    max_num_batched_tokens: Annotated[PositiveInt, _FOR_LOCAL_ENGINES] = 8192
    """A vLLM engine runs at most this many tokens in one forward pass."""
    enable_prefix_caching: Annotated[bool, _FOR_LOCAL_ENGINES, _NOT_OFF_WITH_REPLAY] = True
    """vLLM reuses the KV cache of a prefix that it has already run."""
    enable_chunked_prefill: Annotated[bool, _FOR_LOCAL_ENGINES] = True
    """vLLM may spread a long prompt over several forward passes."""
    enforce_eager: Annotated[bool, _FOR_LOCAL_ENGINES, NEEDS_GPU] = False
    """vLLM runs without CUDA graphs or compilation. A CPU engine always does."""
    run_engines_locally: bool = True
    """The run starts its own engines. When false, it uses the vLLM servers at `remote_inference_engine_urls`."""
    remote_inference_engine_urls: Annotated[list[str], _FOR_REMOTE_ENGINES] = []
    """Your own vLLM servers listen at these addresses: one for each engine, as `host:port` or a URL."""
    enable_http_endpoint: bool = False
    """The run also serves the current policy as an OpenAI endpoint, whose address and key are in `endpoint.json`."""
    http_endpoint_port: Annotated[int, Field(ge=0, le=65535), needs("enable_http_endpoint")] = 8000
    """The policy's OpenAI endpoint listens on this port. A free one is used if this is taken, or 0."""
    vllm_stats_interval: Annotated[int, _FOR_LOCAL_ENGINES] = 1
    """The engines' statistics join the metrics once in this many steps. 0 or less leaves them out."""
    enable_ray_prometheus_stats: Annotated[bool, _FOR_LOCAL_ENGINES] = False
    """vLLM's own metrics are exported through Ray's Prometheus endpoint."""
    async_engine: Annotated[bool, _ALWAYS_ASYNCHRONOUS] = True
    batched: Annotated[bool, _ALWAYS_ASYNCHRONOUS] = False
    fuse_weights: Annotated[bool, Unsupported("engines that quantise the weights to FP8"), LEAVES_TRAINING_ALONE] = (
        False
    )
    max_input_length: Annotated[PositiveInt | None, LIMITED_BY_GATEWAY] = None
    timeout_multiplier: Annotated[PositiveFloat, _AGENT_RUNS_TURNS] = 1.0
    append_eos_token_after_stop_str_in_multi_turn: Annotated[bool, _AGENT_RUNS_TURNS] = True
    max_turns: Annotated[PositiveInt, _AGENT_RUNS_TURNS] = 1

    @property
    def engine_size(self) -> int:
        """The GPUs of one engine, which is also its number of tensor-parallel processes."""
        others = self.inference_engine_data_parallel_size * self.inference_engine_pipeline_parallel_size
        return self.inference_engine_tensor_parallel_size * others

    @property
    def decode_context_size(self) -> int:
        """The size of decode context parallelism that is asked for, under either of its names."""
        in_arguments = self.engine_init_kwargs.decode_context_parallel_size
        return max(self.inference_engine_decode_context_parallel_size, in_arguments)

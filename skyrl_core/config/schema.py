"""Every setting, with its type, its default and its meaning.

The names are those of SkyRL-style recipes. `support.py` lists the settings that do not act, and the refused values.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from skyrl_core.trajectory import Sampling, Treatment

LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, le=1)]


def user_path(path: str | Path) -> Path:
    """A path as a user wrote it, made absolute. Unlike `Path.expanduser`, it lets `~name` be a plain name."""
    return Path(os.path.expanduser(path)).resolve()


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Algorithm(Section):
    advantage_estimator: str = "grpo"
    """How rewards become advantages."""
    rloo_n_min_group_size: Annotated[int, Field(ge=2)] = 4
    """A group with fewer unmasked episodes gets zero advantages."""
    loss_reduction: Literal[
        "token_mean", "sequence_mean", "seq_mean_token_sum_norm", "seq_mean_token_sum_norm_global"
    ] = "token_mean"
    """How token losses are weighted over the whole batch."""
    eps_clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped below at 1 minus this."""
    eps_clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped above at 1 plus this."""
    clip_reference: Literal["learner", "sampler"] = "learner"
    """Whose logprob the ratio is taken against: the learner's at the start of the step, or the engine's."""
    use_tis: bool = True
    """With the learner as reference, weight each token by its truncated importance ratio to the engine."""
    tis_imp_ratio_cap: PositiveFloat = 2.0
    """Where that ratio is truncated."""
    use_kl_loss: bool = True
    kl_loss_coef: NonNegativeFloat = 0.001


class Model(Section):
    path: str | None = None
    """A Hugging Face model id, or a folder in that format."""


class Optimizer(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate, which is constant."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decoupled weight decay."""
    adam_betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient's global norm is clipped to this."""


class Fsdp(Section):
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    """Free a layer's gathered weights after its forward pass."""
    fsdp_size: int = -1
    """Ranks that share one copy of the model; -1 for all."""


class Policy(Section):
    model: Model = Model()
    optimizer_config: Optimizer = Optimizer()
    fsdp_config: Fsdp = Fsdp()


class Reference(Section):
    fsdp_config: Fsdp = Fsdp()


class Placement(Section):
    colocate_all: bool = True
    """Put the engines on the learner's GPUs and train synchronously."""
    policy_num_nodes: PositiveInt = 1
    """Nodes for the learner."""
    policy_num_gpus_per_node: PositiveInt = 4
    """Learner ranks on each. Without GPUs, a rank is a CPU process."""
    ref_num_nodes: PositiveInt = 1
    ref_num_gpus_per_node: PositiveInt = 4


class FullyAsync(Section):
    max_staleness_steps: NonNegativeInt = 4
    """How many updates may lie between a group's oldest token and its training. 0 is synchronous."""
    num_parallel_generation_workers: PositiveInt = 768
    """The most groups that run at once."""


class Timeouts(Section):
    startup_sec: PositiveFloat = 1800
    """For placing the actors and loading the model."""
    rollout_sec: PositiveFloat = 7200
    """For a rollout worker that has groups to finish one of them."""
    learner_sec: PositiveFloat = 7200
    """For one update or export."""
    sync_sec: PositiveFloat = 600
    """For one weight sync."""


class Trainer(Section):
    strategy: str = "fsdp2"
    seed: NonNegativeInt = 42
    """Seeds the order of tasks, sampling, and generated tasks."""
    algorithm: Algorithm = Algorithm()
    policy: Policy = Policy()
    ref: Reference = Reference()
    placement: Placement = Placement()
    fully_async: FullyAsync = FullyAsync()
    timeouts: Timeouts = Timeouts()
    epochs: PositiveInt = 1
    """Passes over the training tasks."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps, if the epochs last that long."""
    train_batch_size: PositiveInt = 1024
    """Groups in a step."""
    policy_mini_batch_size: PositiveInt | None = None
    """Groups in an update. It must equal `train_batch_size`, which null stands for."""
    update_epochs_per_batch: PositiveInt = 1
    micro_train_batch_size_per_gpu: PositiveInt = 1
    """Episodes packed into one forward and backward pass. It changes memory and speed, not the gradient."""
    micro_forward_batch_size_per_gpu: PositiveInt = 1
    gradient_checkpointing: bool = True
    """Recompute activations in the backward pass, to save memory."""
    max_prompt_length: PositiveInt = 512
    eval_before_train: bool = True
    """Evaluate the untrained model, as step 0."""
    eval_interval: int = 5
    """Evaluate after every this many steps, and after the last. 0 or less turns both off."""
    eval_batch_size: PositiveInt = 1024
    """The most validation tasks that run at once. All of them are evaluated."""
    run_name: Annotated[str, Field(pattern=r"^[^/.][^/]*$")] | None = None
    """The run's folder under `experiments_dir`; null for a timestamp."""
    export_path: str | None = None
    """Where exports go; null for `exports/` in the run's folder."""
    hf_save_interval: int = -1
    """Also export after every this many steps. The final model is always exported."""
    log_level: LogLevel = "INFO"
    """For the driver's own lines, in `logs/train.log` and on the console."""
    ckpt_interval: int = 10
    ckpt_path: str | None = None
    max_ckpts_to_keep: int = 2
    resume_mode: Literal["latest", "none", "from_path"] | None = "latest"
    hf_hub_repo_id: str | None = None
    hf_hub_private: bool = False
    hf_hub_revision: str = "main"
    enable_db_registration: bool = False
    project_name: str = "skyrl"
    logger: str | list[str] = "console"
    tracker_commit_each_step: bool = False


class SamplingParams(Section):
    max_generate_length: PositiveInt = 1024
    """The most tokens in one reply."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Applies to training and evaluation, whatever a request asks for, as do `top_p` and `top_k`."""
    top_p: Fraction = 1.0
    """Keep the likeliest tokens, up to this probability."""
    top_k: Annotated[int, Field(ge=-1)] = -1
    """Keep this many tokens; -1 or 0 for all."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)


class EngineInitKwargs(Section):
    max_model_len: Annotated[int, Field(ge=32)] | None = None
    """The context window; null for the model's own."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """Each engine's KV cache. Null leaves it to `gpu_memory_utilization`, or on a CPU takes 512 MiB or two windows."""
    custom_chat_template_chat_completion_path: str | None = None
    """A Jinja file to use in place of the model's chat template."""


class Generator(Section):
    backend: str = "vllm"
    model_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "bfloat16"
    """The engines' dtype. `auto` is bfloat16 on GPUs and float32 on CPUs."""
    num_inference_engines: PositiveInt = 1
    """vLLM engines, each on one GPU."""
    inference_engine_tensor_parallel_size: PositiveInt = 4
    num_rollout_workers: PositiveInt = 4
    """Processes that run trials, each with its own gateway."""
    n_samples_per_prompt: PositiveInt = 5
    """Episodes in a training group."""
    eval_n_samples_per_prompt: PositiveInt = 1
    """Episodes for each validation task."""
    sampling_params: SamplingParams = SamplingParams()
    engine_init_kwargs: EngineInitKwargs = EngineInitKwargs()
    weight_sync_backend: Literal["nccl", "gloo"] = "nccl"
    """CPUs and shared GPUs always use gloo."""
    gpu_memory_utilization: Fraction = 0.8
    """Passed to vLLM."""
    max_num_seqs: PositiveInt = 1024
    """Passed to vLLM."""
    max_num_batched_tokens: PositiveInt = 8192
    """Passed to vLLM."""
    enable_prefix_caching: bool = True
    """Passed to vLLM."""
    enable_chunked_prefill: bool = True
    """Passed to vLLM."""
    enforce_eager: bool = False
    """Passed to vLLM. A CPU engine is always eager."""
    run_engines_locally: bool = True
    async_engine: bool = True
    batched: bool = False
    enable_http_endpoint: bool = False
    enable_ray_prometheus_stats: bool = False
    vllm_stats_interval: int = 1
    timeout_multiplier: PositiveFloat = 1.0
    append_eos_token_after_stop_str_in_multi_turn: bool = True
    max_turns: PositiveInt = 1


class GeneratedTasks(Section):
    train: NonNegativeInt = 0
    """Where `train_data` is empty, generate this many file-handling tasks."""
    val: NonNegativeInt = 0
    """Held-out tasks to generate with them, where `val_data` is empty too."""


class Data(Section):
    train_data: list[str] = []
    """Folders of Harbor tasks, or single tasks."""
    val_data: list[str] = []
    """The same, for evaluation."""
    generated_tasks: GeneratedTasks = GeneratedTasks()


class Harbor(Section):
    name: str = "terminus-2"
    """The agent: `terminus-2`, or `bash-block` for small models."""
    environment_type: str = "daytona"
    """The sandbox: `bubblewrap`, or one of Harbor's."""
    max_episodes: PositiveInt = 16
    """The most turns that the agent takes."""
    n_concurrent_trials: PositiveInt = 16
    """The most trials that run at once, over all rollout workers."""
    override_timeout_sec: PositiveFloat | None = None
    """Replaces the task's time limit for the agent."""
    verifier_override_timeout_sec: PositiveFloat | None = None
    """Replaces the task's time limit for the verifier."""
    override_cpus: PositiveInt | None = None
    """Replaces the task's request."""
    override_memory_mb: PositiveInt | None = None
    """Replaces the task's request."""
    override_storage_mb: PositiveInt | None = None
    """Replaces the task's request."""
    auto_snapshot: bool = False
    """Daytona only: build each image once."""
    extra_body: dict[str, Any] = {}
    """Merged into each chat request. The gateway reads `chat_template_kwargs`."""
    enable_summarize: bool = True
    """Passed to terminus-2."""
    store_all_messages: bool = True
    """Passed to terminus-2."""
    trajectory_config: dict[str, bool] = {}
    """Passed to terminus-2."""
    record_terminal_session: bool = True
    """Passed to terminus-2."""
    interleaved_thinking: bool = False
    """Passed to terminus-2."""
    log_level: LogLevel = "WARNING"
    """For Harbor's lines in the rollout workers' logs."""
    enable_error_classification: bool = False
    """Treat errors by the lists below. When false, one error masks its whole group."""
    passthrough_exceptions: list[str] = []
    """Errors after which the verifier's reward stands and the tokens are trained."""
    mask_exceptions: list[str] = [
        "DaytonaError",
        "EnvironmentStartTimeoutError",
        "NetworkError",
        "ConnectionError",
        "RewardFileNotFoundError",
        "RewardFileEmptyError",
    ]
    """Errors that take the episode out of training and out of the baseline."""
    zero_exceptions: list[str] = ["AgentTimeoutError", "ContextLengthExceededError"]
    """Errors that score 0 in the baseline, without training the tokens."""
    default_error_treatment: Treatment = "zero"
    """For an unlisted error that is not an infrastructure fault."""
    strict_json_parser: bool = False
    enable_episode_logging: bool = True
    enable_pane_logging: bool = True
    enable_reward_shaping: bool = False
    max_retries: NonNegativeInt = 2
    min_wait_sec: NonNegativeFloat = 1.0
    max_wait_sec: NonNegativeFloat = 60.0
    wait_multiplier: PositiveFloat = 2.0
    exclude_exceptions: list[str] = []


class ModelInfo(Section):
    max_input_tokens: PositiveInt = 32768
    """The gateway refuses a longer prompt."""
    max_output_tokens: PositiveInt = 8192
    """A second limit on one reply, beside `max_generate_length`."""


class Archiving(Section):
    enabled: bool = False


class TraceUpload(Section):
    enabled: bool = False
    repo_org: str | None = None
    episodes: Literal["last", "all"] = "last"
    dataset_type: str = "SFT"
    cleanup: bool = True


class TerminalBench(Section):
    trials_dir: str | None = None
    """Where Harbor writes its trials; null for `trace_jobs/` in the run's folder."""
    harbor: Harbor = Harbor()
    model_info: ModelInfo = ModelInfo()
    archiving: Archiving = Archiving()
    trace_upload: TraceUpload = TraceUpload()

    @field_validator("trials_dir")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        """Workers read it, and their working directory may be another."""
        return path and str(user_path(path))


class Config(Section):
    experiments_dir: str = "experiments"
    """The folder that holds runs. Every node must see it."""
    environment_class: str = "environments.terminal_bench.environment:TerminalBench"
    """The `Environment` that loads tasks and runs episodes, as `module:Class`."""
    trainer: Trainer = Trainer()
    generator: Generator = Generator()
    data: Data = Data()
    terminal_bench_config: TerminalBench = TerminalBench()

    @property
    def max_staleness(self) -> int:
        return 0 if self.trainer.placement.colocate_all else self.trainer.fully_async.max_staleness_steps

    @property
    def learner_ranks(self) -> int:
        return self.trainer.placement.policy_num_nodes * self.trainer.placement.policy_num_gpus_per_node

    @property
    def rollout_workers(self) -> int:
        """A worker without a trial slot could never finish a group."""
        return min(self.generator.num_rollout_workers, self.terminal_bench_config.harbor.n_concurrent_trials)


def leaves(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted key."""
    found = {}
    for name, value in section:
        found.update(leaves(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else {prefix + name: value})
    return found

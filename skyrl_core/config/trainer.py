"""The `trainer` settings."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skyrl_core.config import megatron
from skyrl_core.config.algorithm import Algorithm, for_estimators
from skyrl_core.config.base import AbsolutePath, Fraction, LogLevel, Section
from skyrl_core.config.conditions import (
    LIMITED_BY_GATEWAY,
    NEEDS_REFERENCE,
    NEEDS_VALIDATION,
    NOT_IN_FINE_TUNING,
)
from skyrl_core.config.learner_models import (
    Critic,
    Policy,
    Reference,
)
from skyrl_core.config.markers import (
    LEAVES_TRAINING_ALONE,
    NeverUsed,
    PlannedRun,
    UnusedIf,
    needs,
)
from skyrl_core.mesh import Mesh


def _has_no_pass_without_gradient(run: PlannedRun) -> bool:
    config = run.config
    needs_old_logprobs = config.updates_per_step > 1 and config.trainer.algorithm.clip_reference == "learner"
    return not (config.uses_reference or config.uses_critic or config.teacher.place or needs_old_logprobs)


_RANKS_ARE_PLACED_FIRST = NeverUsed("the ranks are always placed before the engines, and each sees only its own GPU")
_NOT_WHEN_COLOCATED = UnusedIf(
    "colocate_all trains synchronously",
    lambda run: run.config.trainer.placement.colocate_all,
    when="colocate_all is on",
)
_NEEDS_REFERENCE_APART = UnusedIf(
    "the reference model has no GPUs of its own", lambda run: not run.config.reference_is_apart
)
_NEEDS_DEADLINE = needs("group_deadline_sec", "there is no group_deadline_sec")
_NOT_BESIDE_SHARED_GPUS = UnusedIf("colocate_all is on", lambda run: run.section.colocate_all)
_NEEDS_SPARE_EPISODES = UnusedIf(
    "a group needs all of its episodes",
    lambda run: (
        run.section.group_deadline_sec and run.config.episodes_at_deadline >= run.config.generator.n_samples_per_prompt
    ),
)
_NEEDS_PASS_WITHOUT_GRADIENT = UnusedIf("there is no pass without a gradient", _has_no_pass_without_gradient)
_NEEDS_EARLY_ADVANTAGES = UnusedIf(
    "an episode's advantage is known only once it has run",
    lambda run: run.section.algorithm.has_token_advantages or run.config.teacher.place,
    when="tokens get advantages of their own, as by whitening, a teacher or KL in the reward",
)
_NEEDS_POLICY_LOSS_ALONE = UnusedIf(
    "the KL or entropy term needs every episode",
    lambda run: run.config.uses_reference or run.section.algorithm.use_entropy_loss,
    when="there is a KL or entropy term",
)
_NEEDS_CHECKPOINTS = UnusedIf("checkpoints are off", lambda run: run.section.ckpt_interval <= 0)
_NEEDS_KEPT_BATCHES = UnusedIf("last and spikes are 0", lambda run: not (run.section.last or run.section.spikes))
_NEEDS_EVALUATIONS = UnusedIf("eval_interval is 0 or less", lambda run: run.section.eval_interval <= 0)
_NEEDS_RESUME_FROM_PATH = UnusedIf("resume_mode is not from_path", lambda run: run.section.resume_mode != "from_path")
_NEEDS_WHOLE_EXPORT = UnusedIf(
    "only the adapter is exported",
    lambda run: run.config.exports_only_adapter,
)
_NEEDS_HUB_REPO = needs("hf_hub_repo_id", "there is no hf_hub_repo_id, so no model is uploaded")
_NEEDS_WANDB = UnusedIf("wandb is not in trainer.logger", lambda run: "wandb" not in run.section.loggers)
_NEEDS_TRACKER = UnusedIf(
    "trainer.logger names no tracker", lambda run: {"wandb", "tensorboard"}.isdisjoint(run.section.loggers)
)
_ALWAYS_PACKED = UnusedIf(
    "context and tensor parallelism divide one packed row",
    lambda run: not run.section.use_sample_packing and run.section.packs_samples,
    when="it is false and there is context or tensor parallelism, which always packs",
)
_NEEDS_PACKING = UnusedIf("use_sample_packing is off", lambda run: not run.section.packs_samples)
_NEEDS_CHECKPOINTING = needs("gradient_checkpointing", "gradient_checkpointing is off")
_CRITIC_SHARES_RANKS = NeverUsed("the critic lives in the policy's ranks")
_NO_REENTRY = NeverUsed("the learner always checkpoints without re-entry")
_KERNEL_IS_NAMED = NeverUsed("trainer.attention_kernel chooses the kernel")


class Placement(Section):
    """The nodes and GPUs of the learner, and whether the engines share them."""

    colocate_all: Annotated[bool, NOT_IN_FINE_TUNING] = True
    """The engines share the learner's GPUs, and training is synchronous."""
    policy_num_nodes: PositiveInt = 1
    """The learner runs on this many nodes."""
    policy_num_gpus_per_node: PositiveInt = 4
    """The learner has this many ranks on each of its nodes. Without GPUs, a rank is a CPU process."""
    colocate_policy_ref: Annotated[bool, NOT_IN_FINE_TUNING, NEEDS_REFERENCE, _NOT_BESIDE_SHARED_GPUS] = True
    """The reference is on the policy's ranks, and not on [GPUs of its own](algorithms.md#a-separate-reference)."""
    ref_num_nodes: Annotated[PositiveInt, _NEEDS_REFERENCE_APART] = 1
    """A reference model with GPUs of its own has this many groups of ranks, each within a node."""
    ref_num_gpus_per_node: Annotated[PositiveInt, _NEEDS_REFERENCE_APART] = 4
    """A reference model with GPUs of its own has this many ranks in each group."""
    critic_num_nodes: Annotated[PositiveInt, _CRITIC_SHARES_RANKS] = 1
    critic_num_gpus_per_node: Annotated[PositiveInt, _CRITIC_SHARES_RANKS] = 4
    policy_strict_spread_pg: Annotated[bool, _RANKS_ARE_PLACED_FIRST] = False
    policy_per_gpu_bundles: Annotated[bool, _RANKS_ARE_PLACED_FIRST] = False
    policy_force_cvd_mask: Annotated[bool, _RANKS_ARE_PLACED_FIRST] = False


_NEEDS_GROUPS_WITHOUT_SIGNAL = UnusedIf(
    "with a teacher or a token estimator, every group counts as having signal",
    lambda run: run.config.teacher.place or run.config.trainer.algorithm.token_estimator,
    when="there is a teacher or a token estimator",
)
_NEEDS_OWN_ENGINES = UnusedIf(
    "the servers do not tell the size of their caches",
    lambda run: not run.config.generator.run_engines_locally,
    when="run_engines_locally is off",
)


class FullyAsync(Section):
    """How far rollouts may run ahead of the learner, and how long a group is waited for."""

    max_staleness_steps: Annotated[NonNegativeInt, _NOT_WHEN_COLOCATED] = 4
    """At most this many steps lie between a group's oldest token and its training. 0 is synchronous."""
    num_parallel_generation_workers: PositiveInt = 768
    """At most this many groups run at once."""
    group_deadline_sec: Annotated[PositiveFloat | None, _NEEDS_SPARE_EPISODES] = None
    """This long after its last episode began, a group masks those still running, as soon as enough have a reward."""
    group_deadline_min_episodes: Annotated[
        Annotated[int, Field(ge=2)] | None, _NEEDS_DEADLINE, _NEEDS_SPARE_EPISODES
    ] = None
    """A group that is past its deadline ends once this many episodes have a reward.

    Null means half of the group. It never means fewer than the estimator needs.
    """
    max_refills_per_step: Annotated[NonNegativeInt, _NEEDS_GROUPS_WITHOUT_SIGNAL] = 0
    """In each step, up to this many groups whose advantages are all 0 are replaced with other tasks."""
    max_kv_cache_share: Annotated[PositiveFloat | None, _NEEDS_OWN_ENGINES, LEAVES_TRAINING_ALONE] = 1.0
    """An episode [waits](environments.md#room-in-the-kv-caches) while histories fill this share of the KV caches.

    With null it never does.
    """


class Watchdog(Section):
    """When a run that is stalled, failing or not learning says so, or stops."""

    explain_after_sec: PositiveFloat = 900
    """After this long without a step, the run says where the time goes."""
    max_masked_share: Fraction = 0.5
    """The run stops when a larger share of the recent episodes is masked: those of four batches, and at least 256.

    At 1 it never does.
    """
    max_steps_without_signal: PositiveInt | None = 20
    """The run fails after this many steps in a row whose advantages were all 0, or at the end if all were.

    With null it never does.
    """
    max_task_failures: PositiveInt = 2
    """A task is set aside when this many of its groups in a row were wholly masked or sampled nothing."""


class KeptBatchSettings(Section):
    """Which batches outlive their step, for `skyrl-core replay`."""

    last: NonNegativeInt = 0
    """The batches of this many of the latest steps are kept for [a replay](runs.md#replay)."""
    spikes: NonNegativeInt = 3
    """This many steps whose gradient spiked or was not finite keep their batch, the worst first."""
    spike_factor: Annotated[float, Field(gt=1), needs("spikes", "spikes is 0")] = 5
    """A gradient spikes if its norm is above this many times the median of the 20 before it."""
    max_gb: Annotated[PositiveFloat, _NEEDS_KEPT_BATCHES] = 20
    """Kept batches, and the checkpoints that are kept for their sake, take at most this much disk."""


class Timeouts(Section):
    """The deadline of each thing that the driver waits for."""

    startup_sec: PositiveFloat = 1800
    """Placing the actors and loading the model may take this long."""
    rollout_sec: PositiveFloat = 7200
    """A rollout worker that has groups must finish one of them within this time."""
    learner_sec: PositiveFloat = 7200
    """One step's updates, a checkpoint or an export may take this long."""
    sync_sec: PositiveFloat = 600
    """One weight sync may take this long."""
    ping_sec: PositiveFloat = 300
    """An engine or a rollout worker has this long to show that it is alive, and the ranks to leave an aborted sync."""
    publish_sec: PositiveFloat = 3600
    """Archiving, uploads and registration may take this long when the job ends. `skyrl-core publish` does the rest."""
    publish_interrupted_sec: PositiveFloat = 20
    """Archiving, uploads and registration may take this long when a signal has ended the job."""

    @property
    def collective_sec(self) -> float:
        """The timeout of the ranks' process groups, which must not end a wait before the driver's deadline does."""
        return max(self.startup_sec, self.learner_sec, self.sync_sec + self.ping_sec)


class RopeScaling(Section):
    """How rotary positions are stretched, for a longer window than the model was trained on."""

    rope_type: Literal["yarn", "linear"] | None = None
    """`yarn` or `linear` stretches the model's positions, in the learner, the reference, the engines and exports."""
    factor: Annotated[float, Field(ge=1)] | None = None
    """RoPE scaling stretches the model's positions by this factor."""
    original_max_position_embeddings: PositiveInt | None = None
    """The model was trained on this many positions, before RoPE scaling. Null takes the number in its config."""


class Trainer(Section):
    """The learner and the training loop: batches, evaluation, checkpoints, exports and trackers."""

    strategy: Literal["fsdp2", "megatron"] = "fsdp2"
    """The learner is always FSDP2. With `megatron`, `megatron_config` gives [its layout](models.md#parallelism)."""
    seed: NonNegativeInt = 42
    """The seed decides the order of tasks, the sampling, and the generated tasks."""
    algorithm: Annotated[Algorithm, NOT_IN_FINE_TUNING] = Algorithm()
    policy: Policy = Policy()
    ref: Annotated[Reference, NOT_IN_FINE_TUNING, NEEDS_REFERENCE] = Reference()
    critic: Annotated[Critic, NOT_IN_FINE_TUNING, for_estimators("gae")] = Critic()
    placement: Placement = Placement()
    fully_async: Annotated[FullyAsync, NOT_IN_FINE_TUNING] = FullyAsync()
    timeouts: Timeouts = Timeouts()
    watchdog: Annotated[Watchdog, NOT_IN_FINE_TUNING] = Watchdog()
    kept_batches: KeptBatchSettings = KeptBatchSettings()
    rope_scaling: RopeScaling = RopeScaling()
    epochs: PositiveInt = 1
    """The run makes this many passes over the training tasks."""
    max_steps: PositiveInt | None = None
    """The run stops after this many steps, if the epochs last that long."""
    train_batch_size: PositiveInt = 1024
    """A step trains on this many groups, or in fine-tuning on this many conversations."""
    policy_mini_batch_size: Annotated[PositiveInt | None, NOT_IN_FINE_TUNING] = None
    """An update trains on this many groups. The number must divide `train_batch_size`. Null means the whole batch."""
    update_epochs_per_batch: Annotated[PositiveInt, NOT_IN_FINE_TUNING] = 1
    """A step makes this many passes over its mini-batches."""
    micro_train_batch_size_per_gpu: PositiveInt | None = None
    """A forward and backward pass takes as many tokens as this many of its mini-batch's longest episode.

    Null means 1 on CPUs. On GPUs, passes are then [filled](scaling.md#micro-batches) to the memory that there is.
    """
    max_micro_batch_tokens: PositiveInt | None = None
    """A forward and backward pass takes at most this many tokens, unless one episode is longer.

    Null means what a GPU has memory for. An episode whose branches together exceed the context window too is
    [spread](models.md#many-branches). The size of a micro-batch changes memory and speed, and not the gradient.
    """
    micro_forward_batch_size_per_gpu: Annotated[PositiveInt, _NEEDS_PASS_WITHOUT_GRADIENT] = 1
    """A pass without a gradient takes this many episodes: the reference's, and the policy's before several updates."""
    skip_zero_advantages: Annotated[bool, _NEEDS_EARLY_ADVANTAGES, _NEEDS_POLICY_LOSS_ALONE] = True
    """The learner does not run episodes whose advantage is 0. The update is the same."""
    share_prefixes: Annotated[bool, _NEEDS_PACKING] = True
    """The learner runs the tokens with which a micro-batch's sequences begin alike only once, for the same update."""
    chunked_logits: bool = True
    """Logits are computed a chunk at a time. Otherwise, and if a model's head is not plain, they are made at once."""
    logits_chunk_bytes: PositiveInt = 2**28
    """A chunk of logits has this size in fp32. The loss takes a few times as much memory."""
    gradient_checkpointing: bool = True
    """The backward pass recomputes activations, to save memory."""
    selective_checkpointing: Annotated[bool | Literal["auto"], _NEEDS_CHECKPOINTING] = "auto"
    """The backward pass does not run attention again, whose output is kept. `auto` does so where GPUs have room."""
    compile_layers: bool | Literal["auto"] = "auto"
    """The layers' norms, RoPE and MLPs are [compiled](scaling.md#fast-paths-on-a-gpu). `auto` does so on GPUs."""
    attention_kernel: Annotated[Literal["auto", "flash4", "flash3", "flash2"], _NEEDS_PACKING] = "auto"
    """Packed rows use this FlashAttention on a GPU. `auto` takes the newest that is installed and proves right."""
    gradient_checkpointing_use_reentrant: Annotated[bool, _NO_REENTRY] = False
    use_sample_packing: Annotated[bool, _ALWAYS_PACKED] = True
    """A micro-batch runs as one row. Otherwise, and for models that cannot be packed, sequences are padded."""
    flash_attn: Annotated[bool, _KERNEL_IS_NAMED] = True
    attn_backend: Annotated[str, _KERNEL_IS_NAMED] = "auto"
    max_prompt_length: Annotated[PositiveInt, LIMITED_BY_GATEWAY] = 512
    eval_before_train: Annotated[bool, NEEDS_VALIDATION] = True
    """The untrained model is evaluated, as step 0."""
    eval_interval: Annotated[int, NEEDS_VALIDATION] = 5
    """The model is evaluated once in this many steps, and after the last. 0 or less turns both off."""
    eval_holds_training: Annotated[bool, NOT_IN_FINE_TUNING, NEEDS_VALIDATION] = False
    """The next update waits for an evaluation, which then measures one version. The first and last always do."""
    eval_batch_size: Annotated[PositiveInt, NOT_IN_FINE_TUNING, NEEDS_VALIDATION] = 1024
    """At most this many validation tasks run at once. All of them are evaluated."""
    run_name: Annotated[str, Field(pattern=r"^[^/.][^/]*$")] | None = None
    """The run's folder under `experiments_dir` has this name. Null takes a timestamp."""
    sweep: Annotated[str, Field(pattern=r"^[^/.][^/]*$")] | None = None
    """The run belongs to [the sweep](scaling.md#sweeps) of this name, and renews its report. `--multirun` sets it."""
    export_path: AbsolutePath = None
    """Exported models go to this folder. Null means `exports/` in the run's folder."""
    export_dtype: Annotated[Literal["float32", "bfloat16"], _NEEDS_WHOLE_EXPORT, LEAVES_TRAINING_ALONE] = "float32"
    """Exported weights have this dtype. `bfloat16` halves their size, and rounds them as for engines on GPUs."""
    hf_save_interval: int = -1
    """The model is also exported once in this many steps. The final model is always exported."""
    keep_best_export: Annotated[bool, NEEDS_VALIDATION, _NEEDS_EVALUATIONS] = False
    """The model with the [best validation score](runs.md#exports) is kept. Training waits for each score."""
    log_level: LogLevel = "INFO"
    """The driver logs its own lines from this level on, in `logs/train.log` and on the console."""
    vllm_stats_interval: Annotated[int | None, NeverUsed("it belongs under generator"), LEAVES_TRAINING_ALONE] = None
    log_path: Annotated[str | None, NeverUsed("logs go to logs/ in the run's folder")] = None
    ckpt_interval: int = 10
    """A checkpoint is saved once in this many steps, after the last, and on a signal. 0 or less turns all three off."""
    ckpt_path: str | None = None
    """Checkpoints go to this folder. Null means `checkpoints/` in the run's folder."""
    max_ckpts_to_keep: Annotated[int, _NEEDS_CHECKPOINTS] = 2
    """This many [checkpoints](runs.md#checkpoints) are kept. 0 or less keeps all.

    With two or more, if the entropy has halved, one of them is the last from before that.
    """
    resume_mode: Literal["latest", "none", "from_path"] | None = "latest"
    """`latest` resumes the newest usable checkpoint if there is one, and `from_path` the one at `resume_path`.

    `none` refuses a folder that has been used.
    """
    max_restarts: NonNegativeInt = 3
    """A job replaces any one engine or rollout worker, restarts the learner, or repeats a weight sync this often."""
    resume_path: Annotated[str | None, _NEEDS_RESUME_FROM_PATH] = None
    """With `resume_mode=from_path`, the run resumes from this `global_step_N` folder."""
    hf_hub_repo_id: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]{1,96}$")] | None = None
    """Exports are uploaded to this `org/name` on the Hub, in the background. Null means no upload."""
    hf_hub_private: Annotated[bool, _NEEDS_HUB_REPO] = True
    """A new model repository on the Hub is private. While this is true, a public one is refused."""
    hf_hub_history_gb: Annotated[NonNegativeFloat, _NEEDS_HUB_REPO] = 50
    """Exports of an unfinished run are uploaded only while they take at most this much together. The last always is."""
    hf_hub_revision: Annotated[str, _NEEDS_HUB_REPO] = "main"
    """Exports are uploaded to this branch, which is made if it is missing."""
    enable_db_registration: bool = False
    """The completed run is written to the Supabase project in the file that the variable `KEYS` names."""
    project_name: Annotated[str, _NEEDS_WANDB] = "skyrl"
    """The run is logged to this W&B project."""
    logger: str | list[str] = "console"
    """Metrics also go to `wandb`, `tensorboard` or a list of them. The console and `metrics.jsonl` are always on."""
    tracker_commit_each_step: Annotated[bool, _NEEDS_TRACKER] = False
    """Trackers get a step as soon as it ends, and not when the next one is recorded."""

    @property
    def loggers(self) -> list[str]:
        """`logger` as a list, however it was written."""
        return [self.logger] if isinstance(self.logger, str) else self.logger

    @property
    def policy_mesh(self) -> Mesh:
        """The parallelism of the policy, which the critic shares."""
        return self.mesh_of(self.policy)

    def mesh_of(self, model: Policy | Reference) -> Mesh:
        """Returns the parallelism of one model. All of them run the same rows, so the policy says how those divide."""
        policy = self.policy
        if self.strategy == "megatron":
            return Mesh(
                context=policy.sequence_parallel_size * megatron.size_of(policy.megatron_config, megatron.CONTEXT),
                tensor=megatron.size_of(policy.megatron_config, megatron.TENSOR),
                experts=megatron.size_of(model.megatron_config, megatron.EXPERTS),
            )
        fsdp = model.fsdp_config
        sizes = fsdp.context_parallel_size * policy.tensor_parallel_size * fsdp.expert_model_parallel_size
        return Mesh(
            max_shards=None if fsdp.fsdp_size == -1 else fsdp.fsdp_size * sizes,
            context=policy.sequence_parallel_size * policy.fsdp_config.context_parallel_size,
            tensor=policy.tensor_parallel_size,
            experts=fsdp.expert_model_parallel_size,
        )

    @property
    def mesh_of_reference_apart(self) -> Mesh:
        """The parallelism of a reference model on ranks of its own, each of which runs whole rows."""
        return replace(self.mesh_of(self.ref), context=1, tensor=1)

    def offloads(self, model: Policy | Reference) -> bool:
        """Says whether a model is kept in host memory."""
        translated = self.strategy == "megatron" and megatron.offloads(model.megatron_config)
        return model.fsdp_config.cpu_offload or translated

    @property
    def packs_samples(self) -> bool:
        """Whether a micro-batch is to be one row. Recipes turn that off for a ring of attention, which ours is not."""
        return self.use_sample_packing or self.policy_mesh.ranks_per_row > self.policy.sequence_parallel_size

    @property
    def waits_for_evaluations(self) -> bool:
        """Whether no update is made while an evaluation runs."""
        return self.eval_holds_training or self.keep_best_export

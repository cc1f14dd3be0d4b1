"""The whole config. Each setting has its type, its default, its meaning and its conditions on its field.

The names are those of SkyRL-style recipes. `markers.py` explains the conditions, and `validation.py` has the rules
that concern several keys together.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr

from skyrl_core.config.base import Section
from skyrl_core.config.conditions import NOT_IN_FINE_TUNING
from skyrl_core.config.environments import (
    DOCUMENTS,
    GSM8K,
    MATHS,
    NEMO_GYM,
    PROMPTS,
    STOCKROOM,
    TERMINAL_BENCH,
    TOOL_ENVIRONMENT,
    VERIFIERS,
    read_by,
    shipped_environments,
)
from skyrl_core.config.generator import Generator
from skyrl_core.config.markers import LEAVES_TRAINING_ALONE, NeverUsed, RequiredIf, UnusedIf
from skyrl_core.config.plan import Plan
from skyrl_core.config.rewards import Rewards
from skyrl_core.config.server import Server
from skyrl_core.config.sft import Sft
from skyrl_core.config.source_entry import DataEntry, Sampler, Select
from skyrl_core.config.teacher import Teacher
from skyrl_core.config.terminal_bench import TerminalBench
from skyrl_core.config.tool_use import Documents, NemoGym, Tools
from skyrl_core.config.trainer import Trainer
from skyrl_core.config.variables import HOLDS_ORIGINAL_STACK, Container, Variables, as_text
from skyrl_core.config.verifiers import Verifiers

_FOR_TASK_GENERATORS = read_by(TERMINAL_BENCH, STOCKROOM, DOCUMENTS)
_WITHOUT_TRAIN_DATA = UnusedIf("data.train_data is given", lambda run: run.section.train_data)
_FOR_HARBOR_TASKS = UnusedIf(
    "only Harbor's tasks come in kinds",
    lambda run: not run.config.runs_harbor_trials,
    when="the environment runs no Harbor trials",
)
# Another environment may make its own tasks.
_REQUIRED_FOR_HARBOR_TRIALS = RequiredIf(
    "Harbor's trials need tasks, and none are generated",
    lambda run: run.config.runs_harbor_trials and not run.section.generated_tasks.train,
)
_REQUIRED_FOR_TABLES = RequiredIf(
    "the tasks are a table's rows",
    lambda run: run.config.sft.enabled or run.config.environment_class in (PROMPTS, GSM8K, MATHS),
)
# A server reports its unused keys by itself, so every run that asks this is something else.
_FOR_SERVERS = UnusedIf(
    "only skyrl-core serve, and launch --serve, start a server", lambda run: True, when="the run is not a server"
)


class GeneratedTasks(Section):
    """The synthetic tasks that an environment makes when no data is given."""

    kind: Annotated[Literal["files", "looking"], _FOR_HARBOR_TASKS] = "files"
    """Generated tasks take one command (`files`), or [several turns](sft.md#tasks-that-take-a-look) (`looking`)."""
    train: NonNegativeInt = 0
    """Where `train_data` is empty, the environment generates this many synthetic training tasks."""
    val: NonNegativeInt = 0
    """Where `train_data` and `val_data` are empty, the environment also generates this many validation tasks."""


class Prompts(Section):
    """How a table's rows become prompts."""

    prompt_column: str | None = None
    """This column holds the prompt, as text or messages. Null finds it by [its name](environments.md#columns)."""
    answer_column: str | None = None
    """This column holds the ground truth. Null finds it by the usual names, verl's and slime's among them."""
    system_prompt: str | None = None
    """This system prompt is put before each prompt that has none."""
    max_left_out_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    """A run stops if the grader cannot use more than this share of a split's answers. Fewer are left out and named."""
    max_train_rows: PositiveInt | None = None
    """Training uses only this many rows, from the start of its data."""
    max_val_rows: PositiveInt | None = None
    """Evaluation uses only this many rows, from the start of its data."""


class Data(Section):
    """The tasks that a run trains and is evaluated on."""

    train_data: Annotated[list[DataEntry], _REQUIRED_FOR_HARBOR_TRIALS, _REQUIRED_FOR_TABLES] = []
    """Training takes [Harbor tasks](tasks.md#trials) or [prompts](environments.md#prompts) from these places.

    Each is a file, a folder, or a Hub dataset written `org/name`. An entry may also be
    [a source](environments.md#mixtures) with a name, a weight, an environment and settings of its own.
    """
    val_data: list[DataEntry] = []
    """Evaluation takes its tasks from these files, folders, Hub datasets or [sources](environments.md#validation)."""
    allow_overlap: bool = False
    """Validation tasks may be [training tasks too](configuration.md#data)."""
    generated_tasks: Annotated[GeneratedTasks, NOT_IN_FINE_TUNING, _WITHOUT_TRAIN_DATA, _FOR_TASK_GENERATORS] = (
        GeneratedTasks()
    )
    prompts: Annotated[Prompts, NOT_IN_FINE_TUNING, read_by(PROMPTS, TOOL_ENVIRONMENT)] = Prompts()
    select: Annotated[Select, NOT_IN_FINE_TUNING] = Select()
    sampler: Annotated[Sampler, NOT_IN_FINE_TUNING] = Sampler()

    def entries(self, split: str) -> list[DataEntry]:
        """Returns the entries of `train` or `val`."""
        return self.train_data if split == "train" else self.val_data

    def paths(self, split: str) -> list[str]:
        """Returns the paths of a split's entries. In the config that an environment gets, all are its own."""
        return [path for entry in self.entries(split) for path in ([entry] if isinstance(entry, str) else entry.paths)]


class Fanout(Section):
    """How the original stack spreads rollouts over processes."""

    enabled: bool = True
    num_coordinators: PositiveInt = 4
    cpus_per_coordinator: PositiveInt = 8


class Rollout(Section):
    """The original stack's `rollout` section, which its recipes may still hold."""

    fanout: Fanout = Fanout()


class Check(Section):
    """How much is checked before a run."""

    level: Literal["config", "tasks", "full"] = "config"
    """`skyrl-core check` looks at the `config` alone, also at the `tasks`, or at a `full` start of the actors."""
    sample: NonNegativeInt = 8
    """Before a run on a sandbox other than bubblewrap, this many tasks of each split are tried."""
    gpu_memory_gb: PositiveFloat | None = None
    """`check` and `launch` [predict memory](scaling.md#memory) for GPUs of this many GiB, such as 80 for an H100.

    Null takes the cluster profile's. A run itself asks its GPUs.
    """
    host_memory_gb: PositiveFloat | None = None
    """`check` and `launch` warn if a node needs more than this many GiB. Null takes the cluster profile's."""
    cluster: str | None = None
    """`check` takes the sizes of memory from this [cluster profile](scaling.md#profiles), as `launch` does."""
    memory: Literal["refuse", "warn"] = "refuse"
    """A job that is predicted not to fit on its GPUs is refused. With `warn`, it starts all the same."""


class Config(Section):
    """Every setting of a run. `load.load_config` makes one from a command line, and checks it."""

    experiments_dir: str = "experiments"
    """Each run gets a folder in this one. Every node must see it."""
    device: Annotated[Literal["auto", "cpu"], LEAVES_TRAINING_ALONE] = "auto"
    """With `auto`, a run uses the GPUs that Ray reports. With `cpu`, it leaves them alone."""
    environment_class: Annotated[str, NOT_IN_FINE_TUNING] = TERMINAL_BENCH
    """This `Environment`, as `module:Class`, loads the tasks and plays the episodes."""
    environment_kwargs: Annotated[dict[str, Any], NOT_IN_FINE_TUNING] = {}
    """[An environment of your own](extending.md#an-environment) gets these keyword arguments as its settings."""
    trainer: Trainer = Trainer()
    generator: Annotated[Generator, NOT_IN_FINE_TUNING] = Generator()
    data: Data = Data()
    rewards: Annotated[Rewards, NOT_IN_FINE_TUNING] = Rewards()
    tools: Annotated[Tools, NOT_IN_FINE_TUNING, read_by(TOOL_ENVIRONMENT, STOCKROOM, DOCUMENTS)] = Tools()
    documents: Annotated[Documents, NOT_IN_FINE_TUNING, read_by(DOCUMENTS)] = Documents()
    nemo_gym: Annotated[NemoGym, NOT_IN_FINE_TUNING, read_by(NEMO_GYM)] = NemoGym()
    verifiers: Annotated[Verifiers, NOT_IN_FINE_TUNING, read_by(VERIFIERS)] = Verifiers()
    terminal_bench_config: Annotated[TerminalBench, NOT_IN_FINE_TUNING] = TerminalBench()
    sft: Sft = Sft()
    check: Check = Check()
    plan: Plan = Plan()
    server: Annotated[Server, _FOR_SERVERS] = Server()
    extra_env: Variables = {}
    """The driver and every actor get these [environment variables](from-skyrl.md#variables-and-containers)."""
    container: Annotated[Container, HOLDS_ORIGINAL_STACK] = Container()
    rollout: Annotated[Rollout, NeverUsed("generator.num_rollout_workers sets the processes")] = Rollout()
    teacher: Annotated[Teacher, NOT_IN_FINE_TUNING] = Teacher()

    _written_keys: frozenset[str] = PrivateAttr(frozenset())  # in a recipe file or on the command line

    @property
    def runs_harbor_trials(self) -> bool:
        """Whether the environment is the default one, in either spelling, or a subclass of it."""
        return TERMINAL_BENCH in shipped_environments(self.environment_class)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the config gives to the job's processes."""
        return as_text(self.container.extra_env, self.extra_env)

    @property
    def max_staleness(self) -> int:
        """The bound on staleness that holds in this run. Shared GPUs force it to 0."""
        return 0 if self.trainer.placement.colocate_all else self.trainer.fully_async.max_staleness_steps

    @property
    def learner_ranks(self) -> int:
        """The number of the learner's processes, over all of its nodes."""
        return self.trainer.placement.policy_num_nodes * self.trainer.placement.policy_num_gpus_per_node

    @property
    def rollout_workers(self) -> int:
        """The number of rollout workers that start. One without a trial slot could never finish a group."""
        return min(self.generator.num_rollout_workers, self.terminal_bench_config.harbor.n_concurrent_trials)

    @property
    def episodes_at_deadline(self) -> int:
        """The number of rewarded episodes with which a group that is past its deadline ends."""
        wanted = self.trainer.fully_async.group_deadline_min_episodes
        half = math.ceil(self.generator.n_samples_per_prompt / 2)
        return max(wanted or half, self.trainer.algorithm.least_group_size)

    @property
    def uses_reference(self) -> bool:
        """Whether there is a KL term, which needs a reference model's logprobs."""
        algorithm = self.trainer.algorithm
        return (algorithm.use_kl_loss or algorithm.use_kl_in_reward) and algorithm.kl_loss_coef > 0

    @property
    def replays_routing(self) -> bool:
        """Whether the engines record their choices of experts, for the learner to follow."""
        return self.trainer.policy.fsdp_config.moe_router_replay and not self.sft.enabled

    @property
    def engine_decode_context_size(self) -> int:
        """The decode context parallelism of engines on GPUs. vLLM has none while it records its routing."""
        return 1 if self.replays_routing else self.generator.decode_context_size

    @property
    def uses_lora(self) -> bool:
        """Whether only an adapter is trained."""
        return self.trainer.policy.model.lora.rank > 0

    @property
    def exports_only_adapter(self) -> bool:
        """Whether an export is an adapter, and no whole model."""
        return self.uses_lora and self.trainer.policy.model.lora.export == "adapter"

    @property
    def export_bytes_per_weight(self) -> int:
        """The size of a weight in the export of a whole model."""
        return 4 if self.trainer.export_dtype == "float32" else 2

    @property
    def exports_in_background(self) -> bool:
        """Whether all ranks write exports in mid-run, behind the next step. An adapter is too small to need that."""
        return self.trainer.hf_save_interval > 0 and not self.exports_only_adapter

    @property
    def holds_reference(self) -> bool:
        """Whether the ranks load a reference model. With LoRA, the policy's base serves, unless another is named."""
        same = self.trainer.ref.model.path in (None, self.trainer.policy.model.path)
        return self.uses_reference and not self.reference_is_apart and not (self.uses_lora and same)

    @property
    def reference_is_apart(self) -> bool:
        """Whether the reference model has ranks of its own."""
        placement = self.trainer.placement
        return self.uses_reference and not (placement.colocate_policy_ref or placement.colocate_all)

    @property
    def uses_critic(self) -> bool:
        """Whether a value model is trained beside the policy."""
        return self.trainer.algorithm.advantage_estimator == "gae"

    @property
    def overlong_limit(self) -> int:
        """The length at which the overlong penalty is full."""
        limits = (
            self.generator.sampling_params.max_generate_length,
            self.terminal_bench_config.model_info.max_output_tokens,
        )
        return self.rewards.overlong.max_tokens or min(limits)

    @property
    def updates_per_step(self) -> int:
        """The number of optimiser updates that one batch gets."""
        trainer = self.trainer
        mini_batches = trainer.train_batch_size // (trainer.policy_mini_batch_size or trainer.train_batch_size)
        return mini_batches * trainer.update_epochs_per_batch

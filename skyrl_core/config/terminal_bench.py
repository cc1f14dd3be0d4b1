"""The `terminal_bench_config` settings, which recipe files call `terminal_bench`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from skyrl_core.config.base import AbsolutePath, Fraction, LogLevel, Section, Share, is_url, user_path
from skyrl_core.config.conditions import (
    ALSO_IN_FINE_TUNING,
    NEEDS_VALIDATION,
    TOKEN_TERMS_NEED_NO_SWITCH,
    TUNES_MISSING_FEATURE,
)
from skyrl_core.config.environments import DOCUMENTS, TERMINAL_BENCH, read_by
from skyrl_core.config.markers import (
    ACTS_ON_ERRORS,
    LEAVES_TRAINING_ALONE,
    NAMES_ROLLOUT_CODE,
    NeverUsed,
    Switch,
    Unsupported,
    UnusedEntries,
    UnusedIf,
    UsedDespite,
    needs,
)
from skyrl_core.config.sandbox import FOR_BUBBLEWRAP, Images, Network
from skyrl_core.trajectory import Treatment

TestShaper = Literal["pass_ratio", "effective_pass_ratio", "original", "weighted", "threshold", "binary_partial"]
TranscriptShaper = Literal["thinking_length", "format_quality", "command_quality"]
EXTRA_BODY_TYPES = {"chat_template_kwargs": dict, "response_prefix": str, "max_tokens": int}
OWN_AGENTS = ("terminus-2", "bash-block")

_NO_TRIALS = "the environment runs no Harbor trials"
_NO_SHAPER = "no shaper in use reads it"


def _for_shaper(name: str) -> UnusedIf:
    """Returns the marker of a key that only this shaper reads."""
    return UnusedIf(_NO_SHAPER, lambda run: name not in run.section.shapers, when=f"the shaper {name} is not in use")


_FOR_HARBOR_TRIALS = read_by(TERMINAL_BENCH, reason=_NO_TRIALS)
# Recipes keep some settings in Harbor's section that the rollout workers and gateways read.
_FOR_EVERY_ENVIRONMENT = UsedDespite(_FOR_HARBOR_TRIALS)
_FOR_SANDBOXES = read_by(TERMINAL_BENCH, DOCUMENTS, reason=_NO_TRIALS)
_FOR_TERMINUS = UnusedIf(
    "only terminus-2 reads it",
    lambda run: not run.config.terminal_bench_config.harbor.runs_terminus,
    when="the agent is not terminus-2",
)
_FOR_OWN_AGENTS = UnusedIf(
    "this agent takes its turn limit from agent_kwargs",
    lambda run: set(run.section.agent_names).isdisjoint(OWN_AGENTS),
    when=f"the agent is not {' or '.join(OWN_AGENTS)}",
)
_FOR_DAYTONA = UnusedIf(
    "only Daytona has snapshots", lambda run: run.section.sandbox != "daytona", when="the sandbox is not Daytona"
)
_NOT_FOR_BUBBLEWRAP = UnusedIf(
    "bubblewrap does not limit CPUs", lambda run: run.section.sandbox == "bubblewrap", when="the sandbox is bubblewrap"
)
_WITHOUT_SEVERAL_AGENTS = UnusedIf("harbor.agents is set", lambda run: run.section.agents)
_FOR_AGENTS_BEHIND_A_PROVIDER = UnusedIf(
    "no agent needs it to reach the gateway",
    lambda run: (
        run.section.sandbox in ("bubblewrap", "apptainer", "singularity")
        or set(run.section.agent_names).issubset(OWN_AGENTS)
    ),
    when=f"the sandbox is bubblewrap or Apptainer, or the agent is {' or '.join(OWN_AGENTS)}",
)
_WITHOUT_IMPORT_PATH = UnusedIf("import_path names the sandbox", lambda run: run.section.import_path)
_WITHOUT_PREFIX_IN_BODY = UnusedIf(
    "extra_body has a response_prefix", lambda run: run.section.extra_body.get("response_prefix")
)
_READ_BY_GATEWAY = UnusedEntries("the gateway does not read it", used=tuple(EXTRA_BODY_TYPES))
NEEDS_CLASSIFICATION = needs(
    "enable_error_classification", "enable_error_classification is off, so training masks every error"
)
_NEEDS_RETRIES = needs("max_retries", "max_retries is 0")
_NEEDS_SHAPING = UnusedIf(
    _NO_SHAPER, lambda run: not run.section.enable_reward_shaping, when="enable_reward_shaping is off"
)
_FOR_COMPOSITE = UnusedIf(
    _NO_SHAPER,
    lambda run: not (run.section.enable_reward_shaping and run.section.reward_shaper == "composite"),
    when="the shaper composite is not in use",
)
_FOR_TEST_OUTPUT = UnusedIf(
    _NO_SHAPER,
    lambda run: run.section.shapers.isdisjoint(set(get_args(TestShaper)) - {"original"}),
    when="no shaper in use reads the tests' output",
)
_NEEDS_REPO_ORG = needs("repo_org", "there is no repo_org, so traces stay on disk")
_POOLED_SANDBOXES = Unsupported("pooled sandboxes")


class HintModel(Section):
    """The original stack's process-reward model, whose further keys are accepted as long as none is named."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str | None, Unsupported("hint and process-reward models")] = None


class Harbor(Section):
    """Harbor's agent, sandbox and verifier, and the treatment of errors in every environment."""

    name: Annotated[str, NAMES_ROLLOUT_CODE, _WITHOUT_SEVERAL_AGENTS] = "terminus-2"
    """The agent is `terminus-2`, `bash-block`, [a program](agents.md), another of Harbor's, or `module:Class`."""
    agents: Annotated[list[str], NAMES_ROLLOUT_CODE] = []
    """Each task is played by each of these agents, in groups of its own. They take the place of `name`."""
    agent_kwargs: dict[str, Any] = {}
    """The agent gets these further arguments. With `agents`, each agent's are under its name."""
    gateway_address: Annotated[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*$")] | None,
        _FOR_AGENTS_BEHIND_A_PROVIDER,
        LEAVES_TRAINING_ALONE,
    ] = None
    """An agent in its sandbox reaches its worker at this name or IPv4 address. Null relays through `exec` instead."""
    environment_type: Annotated[str, _WITHOUT_IMPORT_PATH] = "daytona"
    """The sandbox is `bubblewrap`, `apptainer`, or any of Harbor's."""
    import_path: Annotated[str | None, NAMES_ROLLOUT_CODE] = None
    """The sandbox is this Harbor environment, as `module:Class`, in place of `environment_type`."""
    environment_kwargs: dict[str, Any] = {}
    """The sandbox gets these further arguments."""
    unsound_tasks: Annotated[Literal["stop", "skip", "keep"], LEAVES_TRAINING_ALONE] = "stop"
    """A run will `stop` at tasks that `skyrl-core prepare` finds unsound, `skip` them, or `keep` any that can run."""
    host_variables: list[str] = []
    """A task may ask for these variables of the host, as `${NAME}` in its `task.toml`."""
    max_episodes: Annotated[PositiveInt, _FOR_OWN_AGENTS] = 16
    """terminus-2 or bash-block takes at most this many turns. A turn that is cut at the length limit counts."""
    n_concurrent_trials: Annotated[PositiveInt, _FOR_EVERY_ENVIRONMENT, LEAVES_TRAINING_ALONE] = 16
    """At most this many episodes run at once, over all rollout workers and in any environment."""
    override_timeout_sec: PositiveFloat | None = None
    """The agent has this time limit in place of the task's own."""
    eval_timeout_override_sec: Annotated[PositiveFloat | None, NEEDS_VALIDATION, LEAVES_TRAINING_ALONE] = None
    """In evaluation, the agent has this time limit. Null means the same limit as in training."""
    timeout_multiplier: PositiveFloat = 1.0
    """All of a trial's time limits are multiplied by this."""
    verifier_override_timeout_sec: PositiveFloat | None = None
    """The verifier has this time limit in place of the task's own."""
    override_cpus: Annotated[PositiveInt | None, _NOT_FOR_BUBBLEWRAP] = None
    """The sandbox gets this many CPUs in place of what the task asks for."""
    override_memory_mb: Annotated[PositiveInt | None, _FOR_EVERY_ENVIRONMENT, _FOR_SANDBOXES] = None
    """The sandbox gets this much memory in place of what the task asks for."""
    override_storage_mb: Annotated[PositiveInt | None, _FOR_EVERY_ENVIRONMENT, _FOR_SANDBOXES] = None
    """The sandbox gets this much disk space in place of what the task asks for."""
    auto_snapshot: Annotated[bool, _FOR_DAYTONA] = False
    """Daytona builds each image once, as a snapshot."""
    extra_body: Annotated[dict[str, Any], _FOR_EVERY_ENVIRONMENT, ALSO_IN_FINE_TUNING, _READ_BY_GATEWAY] = {}
    """Every chat request has these defaults.

    The gateway reads `chat_template_kwargs`, `response_prefix` and `max_tokens`. Sampling keys that differ from
    `generator.sampling_params` are refused.
    """
    response_prefix: Annotated[str | None, _FOR_EVERY_ENVIRONMENT, _WITHOUT_PREFIX_IN_BODY] = None
    """Every reply starts with this text, which is not trained."""
    reasoning_effort: Annotated[str | None, _FOR_EVERY_ENVIRONMENT, ALSO_IN_FINE_TUNING] = None
    """The chat template gets this value as its variable `reasoning_effort`."""
    enable_summarize: Annotated[bool, _FOR_TERMINUS] = True
    """terminus-2 summarises its history near the limit, which starts a branch. Otherwise an overflow ends the trial."""
    proactive_summarization_threshold: Annotated[NonNegativeInt, _FOR_TERMINUS, needs("enable_summarize")] = 8000
    """terminus-2 summarises once it estimates that fewer tokens than this are free.

    The default shrinks to a quarter of a small window.
    """
    interleaved_thinking: Annotated[bool, _FOR_TERMINUS] = False
    """terminus-2 keeps earlier reasoning in its history."""
    strict_json_parser: Annotated[bool, _FOR_TERMINUS] = False
    """terminus-2 repairs no reply, and treats its parser's warnings as errors."""
    store_all_messages: Annotated[bool, _FOR_TERMINUS, LEAVES_TRAINING_ALONE] = True
    """terminus-2 puts the chat into `result.json`."""
    trajectory_config: Annotated[
        dict[Literal["raw_content", "linear_history"], bool], _FOR_TERMINUS, LEAVES_TRAINING_ALONE
    ] = {}
    """terminus-2 writes `trajectory.json` with these options, `raw_content` and `linear_history`."""
    record_terminal_session: Annotated[bool, _FOR_TERMINUS, LEAVES_TRAINING_ALONE] = True
    """terminus-2 records the terminal with asciinema. In bubblewrap, it does so only if the sandbox has asciinema."""
    enable_pane_logging: Annotated[bool, _FOR_TERMINUS, LEAVES_TRAINING_ALONE] = True
    """terminus-2 writes the terminal's output to `terminus_2.pane`."""
    enable_episode_logging: Annotated[bool, _FOR_TERMINUS, LEAVES_TRAINING_ALONE] = True
    """terminus-2 writes each turn's prompt and reply, cut ones too, to `episodes.jsonl`."""
    log_level: Annotated[LogLevel, LEAVES_TRAINING_ALONE] = "WARNING"
    """Harbor logs from this level on, in the rollout workers' logs."""
    enable_error_classification: Annotated[bool, _FOR_EVERY_ENVIRONMENT, ACTS_ON_ERRORS] = True
    """An error is treated by whose doing it was, and by the error lists. When false, training masks every error."""
    passthrough_exceptions: Annotated[list[str], _FOR_EVERY_ENVIRONMENT, NEEDS_CLASSIFICATION, ACTS_ON_ERRORS] = []
    """In training, the verifier's reward stands after these errors."""
    mask_exceptions: Annotated[list[str], _FOR_EVERY_ENVIRONMENT, NEEDS_CLASSIFICATION, ACTS_ON_ERRORS] = []
    """In training, these errors take the episode out of the loss and the baseline, as infrastructure faults do."""
    zero_exceptions: Annotated[list[str], _FOR_EVERY_ENVIRONMENT, NEEDS_CLASSIFICATION, ACTS_ON_ERRORS] = []
    """In training, these errors get a reward of 0, or less where an honest failure gets less."""
    default_error_treatment: Annotated[Treatment, _FOR_EVERY_ENVIRONMENT, NEEDS_CLASSIFICATION, ACTS_ON_ERRORS] = (
        "passthrough"
    )
    """An unlisted error that the model caused gets this treatment. Without a reward to pass through, it is `zero`."""
    max_retries: Annotated[NonNegativeInt, _FOR_EVERY_ENVIRONMENT, ACTS_ON_ERRORS] = 2
    """An episode is retried this often after an infrastructure fault, and never if it ran out of time or context."""
    min_wait_sec: Annotated[NonNegativeFloat, _FOR_EVERY_ENVIRONMENT, _NEEDS_RETRIES, ACTS_ON_ERRORS] = 1.0
    """An episode waits this long before its first retry. Jitter shortens each wait by up to half."""
    wait_multiplier: Annotated[PositiveFloat, _FOR_EVERY_ENVIRONMENT, _NEEDS_RETRIES, ACTS_ON_ERRORS] = 2.0
    """Each further retry of an episode waits this many times longer."""
    max_wait_sec: Annotated[NonNegativeFloat, _FOR_EVERY_ENVIRONMENT, _NEEDS_RETRIES, ACTS_ON_ERRORS] = 60.0
    """An episode waits at most this long before a retry."""
    exclude_exceptions: Annotated[list[str], _FOR_EVERY_ENVIRONMENT, _NEEDS_RETRIES, ACTS_ON_ERRORS] = []
    """These errors are not retried, beside those that Harbor holds to be permanent."""
    include_exceptions: Annotated[list[str], _FOR_EVERY_ENVIRONMENT, _NEEDS_RETRIES, ACTS_ON_ERRORS] = []
    """If any are listed, only these errors are retried, also permanent ones and, in training, the model's own."""
    reward_weights: dict[str, float] = {}
    """The reward is this weighted sum of the keys of `reward.json`. When empty, it is `reward`, or the only key."""
    reward_range: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    """A verifier's reward lies between these two bounds. One outside them is tampering, and counts as the least."""
    enable_reward_shaping: bool = False
    """The reward that `reward_shaper` computes replaces the verifier's."""
    reward_shaper: Annotated[Literal[TestShaper, TranscriptShaper, "composite"], _NEEDS_SHAPING] = "pass_ratio"
    """This shaper computes the reward, by [its formula](algorithms.md#shaping)."""
    reward_parser: Annotated[Literal["pytest", "unittest", "jest", "generic"] | None, _FOR_TEST_OUTPUT] = None
    """A shaper reads the tests' output as that of `pytest`, `unittest`, `jest` or `generic`. Null detects it."""
    reward_shaping_fallback: Annotated[bool, _FOR_TEST_OUTPUT] = True
    """The verifier's reward stands where a shaper cannot read the tests' output. Otherwise the reward is 0 there."""
    reward_threshold: Annotated[Share, _for_shaper("threshold")] = 1.0
    """The `threshold` shaper gives 1 from this share of passed tests."""
    below_threshold_scale: Annotated[Share, _for_shaper("threshold")] = 0.5
    """Below `reward_threshold`, the `threshold` shaper gives the share of passed tests times this."""
    partial_threshold: Annotated[Share, _for_shaper("binary_partial")] = 0.9
    """The `binary_partial` shaper gives `partial_credit` from this share of passed tests."""
    partial_credit: Annotated[Share, _for_shaper("binary_partial")] = 0.5
    """The `binary_partial` shaper gives this reward when `partial_threshold` of the tests pass, but not all."""
    thinking_target_tokens: Annotated[NonNegativeFloat, _for_shaper("thinking_length")] = 750
    """The `thinking_length` shaper's reward is highest at this many tokens of reasoning a turn."""
    thinking_sigma_tokens: Annotated[PositiveFloat, _for_shaper("thinking_length")] = 250
    """The `thinking_length` shaper's bell curve has this standard deviation."""
    thinking_min_turns_ratio: Annotated[Fraction, _for_shaper("thinking_length")] = 0.5
    """The `thinking_length` shaper's reward is scaled down where less than this share of the turns has reasoning."""
    command_quality_min_turns: Annotated[NonNegativeInt, _for_shaper("command_quality")] = 2
    """The `command_quality` shaper gives 0.5 to a trial with fewer terminal outputs than this."""
    composite_components: Annotated[dict[Literal["verifier", TranscriptShaper], NonNegativeFloat], _FOR_COMPOSITE] = {}
    """The `composite` shaper gives its parts these weights. When empty, `verifier` has 0.55 and the others 0.15."""
    composite_verifier_shaper: Annotated[TestShaper, _FOR_COMPOSITE] = "pass_ratio"
    """This shaper computes the `verifier` part of the `composite` shaper."""
    collect_rollout_details: Annotated[bool, NeverUsed("the gateway always records tokens and logprobs")] = False
    enable_token_reward_channel: Annotated[bool, TOKEN_TERMS_NEED_NO_SWITCH] = False
    enable_span_tagging: Annotated[bool, TOKEN_TERMS_NEED_NO_SWITCH] = False
    prm: Annotated[HintModel, TUNES_MISSING_FEATURE] = HintModel()
    pool_size: Annotated[PositiveInt | None, _POOLED_SANDBOXES] = None
    acquire_timeout: Annotated[PositiveFloat | None, _POOLED_SANDBOXES] = None
    env_cpu: Annotated[PositiveInt | None, _POOLED_SANDBOXES] = None
    env_memory_gb: Annotated[PositiveInt | None, _POOLED_SANDBOXES] = None
    env_disk_gb: Annotated[PositiveInt | None, _POOLED_SANDBOXES] = None

    @field_validator("extra_body")
    @classmethod
    def _readable_by_the_gateway(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name, kind in EXTRA_BODY_TYPES.items():
            value: Any = body.get(name)
            if value is None:
                continue
            if kind is int and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a positive int")
            if type(value) is not kind:
                raise ValueError(f"{name} must be a {kind.__name__}")
        return body

    @field_validator("reward_range")
    @classmethod
    def _ascending(cls, bounds: list[float]) -> list[float]:
        if bounds[0] >= bounds[1]:
            raise ValueError("the first number must be below the second")
        return bounds

    @property
    def composite_weights(self) -> dict[Any, float]:
        """The parts of the `composite` shaper that have a weight above 0."""
        standard = {"verifier": 0.55, "thinking_length": 0.15, "format_quality": 0.15, "command_quality": 0.15}
        return {name: weight for name, weight in (self.composite_components or standard).items() if weight}

    @property
    def shapers(self) -> set[str]:
        """The shapers in use, with `composite` taken apart."""
        if not self.enable_reward_shaping:
            return set()
        if self.reward_shaper != "composite":
            return {self.reward_shaper}
        return {self.composite_verifier_shaper if name == "verifier" else name for name in self.composite_weights}

    @property
    def agent_names(self) -> list[str]:
        """The names of the agents in use, whichever key gives them."""
        return self.agents or [self.name]

    @property
    def may_keep_layers(self) -> bool:
        """Whether the sandbox or one of the agents may need the image store."""
        return self.sandbox == "bubblewrap" or not set(self.agent_names).issubset(OWN_AGENTS)

    @property
    def runs_terminus(self) -> bool:
        """Whether one of the agents is terminus-2, which alone reads many of these keys."""
        return "terminus-2" in self.agent_names

    @property
    def sandbox(self) -> str:
        """The name of the sandbox in use, whichever key gives it."""
        return self.import_path or self.environment_type

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that the chat template gets, unless a request has others."""
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | (self.extra_body.get("chat_template_kwargs") or {})

    @property
    def listed_errors(self) -> set[str]:
        """The names in all five error lists."""
        treated = [*self.passthrough_exceptions, *self.mask_exceptions, *self.zero_exceptions]
        return {*treated, *self.exclude_exceptions, *self.include_exceptions}


class ModelInfo(Section):
    """The limits on a prompt and a reply, and the prices that an agent's records assume."""

    max_input_tokens: PositiveInt = 32768
    """The gateway refuses a longer prompt than this. Unless you set it, it rises to a larger `max_model_len`."""
    max_output_tokens: PositiveInt = 8192
    """A reply ends here or at `max_generate_length`, whichever is less. Unless you set it, it rises to the latter."""
    input_cost_per_token: Annotated[NonNegativeFloat, _FOR_TERMINUS] = 0.0
    """terminus-2's records put this price on each token of a prompt."""
    output_cost_per_token: Annotated[NonNegativeFloat, _FOR_TERMINUS] = 0.0
    """terminus-2's records put this price on each token of a reply."""


class Archiving(Section):
    """The packing of finished trials into tar files."""

    enabled: Annotated[bool, Switch("archiving is off")] = False
    """Finished trials and their transcripts are packed during the run, to stay within inode quotas."""
    archive_every_steps: PositiveInt = 5
    """Trials are archived once in this many steps, and when the job ends."""
    archive_dir: AbsolutePath = None
    """The trials' archives go here, in a folder for each run. Null means `archives/` beside the trials."""
    compression: Literal["gz", "bz2", "xz", "none"] = "gz"
    """The trials' tar files are compressed with `gz`, `bz2`, `xz` or `none`."""
    delete_after_archive: bool = True
    """A trial's folder is deleted once it is in an archive."""
    min_trials_to_archive: PositiveInt = 1
    """During the run, archiving waits until at least this many trials have finished."""


class TraceUpload(Section):
    """The dataset that a run's episodes become, and its upload."""

    enabled: Annotated[bool, Switch("trace_upload is off")] = False
    """When the job ends, its episodes become a dataset in `traces/`."""
    repo_org: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")] | None = None
    """The dataset of traces is uploaded to the Hub as `<repo_org>/<run_name>`. Null keeps it on disk."""
    private: Annotated[bool, _NEEDS_REPO_ORG] = True
    """A new repository of traces on the Hub is private. While this is true, a public one is refused."""
    episodes: Literal["last", "all"] = "last"
    """The dataset of traces has a row for each whole conversation (`last`), or for each of its turns (`all`)."""
    dataset_type: Literal["SFT", "RL"] = "SFT"
    """The dataset of traces has this label, `SFT` or `RL`, in its card and in the registration."""
    cleanup: Annotated[bool, _NEEDS_REPO_ORG] = True
    """A trial's folder and archive are deleted once the Hub has confirmed its rows."""


_NOT_IN_OBJECT_STORAGE = UnusedIf(
    "trials need a file system, so they go to trace_jobs/ in the run's folder",
    lambda run: is_url(run.section.trials_dir),
    when="it is a URL",
)


class TerminalBench(Section):
    """The settings of Harbor's trials, among which recipes also keep some that hold for every environment."""

    trials_dir: Annotated[AbsolutePath, _NOT_IN_OBJECT_STORAGE, LEAVES_TRAINING_ALONE] = None
    """Harbor writes its trials to this folder. Null means `trace_jobs/` in the run's folder."""
    environment_type: Annotated[str | None, NeverUsed("it belongs under harbor"), LEAVES_TRAINING_ALONE] = None
    harbor: Annotated[Harbor, _FOR_HARBOR_TRIALS] = Harbor()
    images: Annotated[Images, FOR_BUBBLEWRAP] = Images()
    network: Annotated[Network, FOR_BUBBLEWRAP] = Network()
    model_info: ModelInfo = ModelInfo()
    archiving: Annotated[Archiving, LEAVES_TRAINING_ALONE] = Archiving()
    trace_upload: Annotated[TraceUpload, LEAVES_TRAINING_ALONE] = TraceUpload()
    prm: Annotated[HintModel, TUNES_MISSING_FEATURE] = HintModel()

    def images_in(self, experiments_dir: str) -> Images:
        """Returns the image settings, with the store's folder filled in."""
        store_dir = self.images.store_dir or str(user_path(experiments_dir) / "image_store")
        return self.images.model_copy(update={"store_dir": store_dir})

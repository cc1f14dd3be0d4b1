"""The plain data that passes between the stages of a run. The fields' names are part of the stored formats."""

from dataclasses import dataclass, field
from typing import Literal

from skyrl_core.kept_sets import KeptSet
from skyrl_core.routing import Routing

Treatment = Literal["passthrough", "zero", "mask"]
Blame = Literal["model", "infrastructure"]
"""Whose doing an episode's ending was. Infrastructure is all but the model: us, a provider, or the user's code."""
GROUP_DEADLINE = "GroupDeadline"
"""The error of an episode that its group did not wait for."""
WORKER_LOST = "WorkerLost"
"""The error of an episode whose group, or one beside it, seems to kill rollout workers."""
REFUSED_REQUEST = "RefusedRequest"
"""The error of an episode whose last request the gateway could not serve, after the model had replied."""
NON_FINITE_REWARD = "NonFiniteReward"
"""The error of an episode whose reward is no number that can be trained on."""
SOURCE_ERRORS = {"function": "RewardFunctionError", "model": "RewardModelError", "judge": "JudgeError"}
"""The error of an episode on which a source of rewards has failed, by the source's name in the config."""
DEFAULT_SOURCE = "default"
"""The source of the tasks that come from plain entries of `data.train_data` or `data.val_data`, or from none."""
TEACHER_LOGPROBS = "teacher_logprobs"
REFERENCE_LOGPROBS = "reference_logprobs"
"""These two name the columns that a frozen model adds to an episode."""


@dataclass(frozen=True)
class Task:
    """One problem of an environment. A group is several episodes of the same task."""

    id: str
    """Unique within its split, and the same on every run."""
    source: str
    """Whatever the environment needs to find the task again, such as a folder."""
    evaluation: bool = False
    """The run sets this on a task that it plays for a score and not for training."""
    digest: str = ""
    """A hash of all that can change its episodes, which a resume compares. If empty, `source` is hashed."""
    identity: str = ""
    """What it shares with every copy of itself, so that no task is in both splits. If empty, its digest serves."""
    data_source: str = DEFAULT_SOURCE
    """The name of the entry in `data.train_data` or `data.val_data` that it came from. The run sets this."""

    @property
    def key(self) -> str:
        """What tells the task from those of other sources too, which may have the same id."""
        return task_key(self.data_source, self.id)


def task_key(source: str, task_id: str) -> str:
    """Returns a task's id, after its source's name unless that is the default source."""
    return task_id if source == DEFAULT_SOURCE else f"{source}/{task_id}"


@dataclass(frozen=True)
class Ticket:
    """The ledger's record that a group has been admitted."""

    number: int
    """Counts admissions, so a lower number is an older group."""
    epoch: int
    task: int
    version: int
    """The weights that the engines served then."""


@dataclass(frozen=True)
class TaskHistory:
    """What the sampler remembers of a task that it has drawn."""

    plays: int
    last_draw: int
    """The number of its source's draws before its latest."""
    flat_groups: int
    """How many of its groups in a row had equal scores. It starts at 1, until a group has varied."""


@dataclass(frozen=True)
class SourcePosition:
    """How far the order of one source's tasks has got."""

    drawn: int
    histories: dict[int, TaskHistory] = field(default_factory=dict)
    """The sampler's records, by the task's index in its source. It is empty without the sampler."""


@dataclass(frozen=True)
class Sampling:
    """The settings that shape the distribution from which an engine samples."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1

    @property
    def records_kept_sets(self) -> bool:
        """Whether sampling truncates, so that the learner needs the tokens that were left."""
        return self.top_k > 0 or self.top_p < 1


@dataclass(frozen=True)
class Reply:
    """What an engine sampled. The lists hold one entry per token."""

    token_ids: list[int]
    logprobs: list[float]
    """After temperature and truncation."""
    versions: list[int]
    """The weight version that sampled each token."""
    kept: list[KeptSet] | None
    """The ids that top-k and top-p left to choose from, or None where they were not recorded."""
    finish_reason: str
    routing: Routing | None = None
    """The experts that the engine chose, if recorded. A branch's turns hold them without gap or overlap."""


@dataclass(frozen=True)
class Turn:
    """One reply of the policy, with the tokens that came before it."""

    context_ids: list[int]
    """The tokens between the branch's previous reply and this one. They are never trained."""
    reply: Reply


Branch = list[Turn]
"""Turns that form one token sequence."""


@dataclass(frozen=True)
class EpisodeSummary:
    """All that the driver learns of an episode."""

    reward: float | None
    treatment: Treatment
    error: str | None
    length: int
    """Tokens that the learner has to run, over all branches."""
    trained_tokens: int
    retried: tuple[str, ...] = ()
    sampled_tokens: int = 0
    """Whether they are trained or not."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The episode's time in each phase."""
    branches: int = 1
    held: bool = False
    """It ran out of time because engines were away, which says nothing of its task or its sandbox."""
    score: float | None = None
    """The reward before penalties, where those could apply."""
    sources: dict[str, float] = field(default_factory=dict)
    """The unweighted parts of the score, where it has several."""
    tool_calls: int = 0
    malformed_calls: int = 0
    """Replies with a call that could not be read, or was cut."""
    blame: Blame | None = field(default=None, compare=False)
    """Whose doing its error was. None for a plain ending, and in files that do not record it."""
    surprisal: float | None = field(default=None, compare=False)
    """Minus the sum of the engine's logprobs of its sampled tokens."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The numbers that the environment reported of its last attempt."""


@dataclass(frozen=True)
class Episode:
    """One play of a task: the tokens of its last attempt, its reward, and how it ended."""

    branches: list[Branch]
    reward: float | None
    """None when masked."""
    treatment: Treatment = "passthrough"
    error: str | None = None
    retried: tuple[str, ...] = ()
    """The errors of earlier attempts."""
    score: float | None = field(default=None, compare=False)
    """The reward before penalties, where those could apply."""
    sources: dict[str, float] = field(default_factory=dict)
    """The unweighted parts of the score, where it has several."""
    blame: Blame | None = field(default=None, compare=False)
    """Whose doing its error was. None for a plain ending, and in files that do not record it."""
    columns: dict[str, list[float]] = field(default_factory=dict)
    """A number for each sampled token, by name. Only a scored copy of a spooled group has any."""

    @property
    def turns(self) -> list[Turn]:
        """The turns of all its branches."""
        return [turn for branch in self.branches for turn in branch]

    def summary(self) -> EpisodeSummary:
        """Returns the episode without its tokens. The worker adds what only it knows, such as the times."""
        sampled = sum(len(turn.reply.token_ids) for turn in self.turns)
        length = sampled + sum(len(turn.context_ids) for turn in self.turns)
        trains = self.treatment != "mask"
        return EpisodeSummary(
            reward=self.reward,
            treatment=self.treatment,
            error=self.error,
            length=length if trains else 0,
            trained_tokens=sampled if trains else 0,
            retried=self.retried,
            sampled_tokens=sampled,
            branches=len(self.branches),
            score=self.score,
            sources=self.sources,
            blame=self.blame,
            surprisal=-sum(sum(turn.reply.logprobs) for turn in self.turns),
        )


@dataclass(frozen=True)
class Group:
    """Every episode of one task in one epoch."""

    epoch: int
    task: str
    episodes: list[Episode]


@dataclass(frozen=True)
class GroupSummary:
    """The driver's handle on a finished group. The tokens stay in the file."""

    episodes: list[EpisodeSummary]
    oldest_version: int | None
    """None if nothing was sampled."""
    path: str | None
    """None for an evaluation group, whose tokens are not kept."""
    name: str | None = None
    newest_version: int | None = None
    source: str = DEFAULT_SOURCE
    """The source of its task. The driver sets this on a training group."""
    common_tokens: int = field(default=0, compare=False)
    """The first prompts of all its branches begin with this many equal tokens."""


def common_tokens(episodes: list[Episode]) -> int:
    """Counts the tokens with which the first prompts of all the episodes' branches begin."""
    prompts = [branch[0].context_ids for episode in episodes for branch in episode.branches if branch]
    # What the first and the last in sorted order share, all do.
    first = min(prompts, default=[])
    last = max(prompts, default=[])
    return next((place for place, token in enumerate(first) if token != last[place]), len(first))


@dataclass(frozen=True)
class TeacherTerm:
    """What a teacher adds to the advantages of one source's episodes."""

    name: str
    """The teacher's name, which is that of the first source that has it."""
    coefficient: float
    clip: float | None = None
    replaces_reward: bool = False

"""The `rewards` settings: what is added to an environment's reward, and the penalties on the sum."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skyrl_core.config.base import Section
from skyrl_core.config.environments import DOCUMENTS, is_other_than
from skyrl_core.config.markers import PlannedRun, RefusedIf, Switch, UnusedIf, needs

_NO_FUNCTION = "there is no rewards.function.path"
_NO_RUBRIC = "there is no rewards.judge.rubric"


def _nothing_asks_the_judge(run: PlannedRun) -> bool:
    """Without a rubric, only an environment that brings its own questions asks the judge."""
    judge = run.config.rewards.judge
    return bool(judge.model) and not judge.rubric and is_other_than(run.config.environment_class, DOCUMENTS)


_NEEDS_QUESTIONS = UnusedIf(
    _NO_RUBRIC, _nothing_asks_the_judge, when="there is no rubric and the environment is not `Documents`"
)


class Function(Section):
    """A reward function of the user's own."""

    path: Annotated[str | None, Switch(_NO_FUNCTION)] = None
    """This `module:function` takes a `FinishedEpisode` and returns a number, which is added to the reward."""
    kwargs: Annotated[dict[str, Any], RefusedIf(_NO_FUNCTION, lambda run: not run.section.path)] = {}
    """[Your reward function](extending.md#a-reward) gets these keyword arguments."""
    weight: float = 1.0
    """The reward function's number has this weight in the sum of rewards."""
    timeout_sec: PositiveFloat = 600
    """The reward function may take this long for one episode."""


class RewardModel(Section):
    """A model that scores whole conversations."""

    path: Annotated[str | None, Switch("there is no rewards.model.path")] = None
    """The reward model is this sequence-classification model: a Hugging Face id, or a folder."""
    weight: float = 1.0
    """The reward model's score has this weight in the sum of rewards."""
    label: str | None = None
    """If the reward model has several labels, the probability of this one is the reward."""
    normalize: bool = False
    """The reward model's score has the `mean` in its config.json taken off, and is divided by its `std`."""
    use_gpu: bool = False
    """The reward model gets a GPU of its own."""
    timeout_sec: PositiveFloat = 600
    """The reward model may take this long for one episode, with its time in the queue."""


class Judge(Section):
    """A language model that grades episodes."""

    model: Annotated[str | None, Switch("there is no rewards.judge.model")] = None
    """The judge is the model that litellm knows by this name, such as `openai/gpt-5-mini`.

    Its key comes from the provider's usual variable.
    """
    api_base: str | None = None
    """The judge is called at this endpoint. Null takes the provider's."""
    rubric: str | None = None
    """The rubric says what the judge is to reward. With one, the judge scores each episode from 0 to 1."""
    weight: Annotated[float, needs("rubric", _NO_RUBRIC)] = 1.0
    """The judge's score by the rubric has this weight in the sum of rewards."""
    timeout_sec: PositiveFloat = 300
    """One request to the judge may take this long."""
    max_retries: NonNegativeInt = 2
    """A request to the judge is repeated this often if it fails, or if its answer cannot be read."""
    max_concurrent: PositiveInt = 32
    """Each rollout worker sends the judge at most this many requests at once."""


class Overlong(Section):
    """The penalty on episodes that come near their length limit."""

    buffer_tokens: Annotated[NonNegativeInt, Switch("the overlong buffer is 0")] = 0
    """Above 0, a length penalty grows from 0 over this many tokens before `max_tokens`."""
    max_tokens: PositiveInt | None = None
    """The length penalty is full at this many tokens, from an episode's first sampled token to its last.

    With null, the penalty goes by the episode's longest reply, and is full at a reply's length limit.
    """
    factor: NonNegativeFloat = 1.0
    """The full length penalty takes this much off the reward."""


class Rewards(Section):
    """The sources whose weighted sum is an episode's reward, and the penalties on that sum."""

    verifier_weight: float = 1.0
    """The environment's own reward has this weight in the sum of rewards."""
    function: Function = Function()
    model: RewardModel = RewardModel()
    judge: Annotated[Judge, _NEEDS_QUESTIONS] = Judge()
    overlong: Overlong = Overlong()
    stop_properly_coef: Annotated[float, Field(le=1)] | None = None
    """If the last reply was cut, a value from 0 to 1 multiplies a positive reward, and one below 0 caps any reward."""

    @property
    def has_other_sources(self) -> bool:
        """Whether anything but the environment gives a reward."""
        return bool(self.function.path or self.model.path or self.judge.rubric)

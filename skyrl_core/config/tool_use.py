"""The settings of the environments whose agents call tools."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from skyrl_core.config.base import Section

STOCKROOM = "environments.tools.stockroom:Stockroom"
DOCUMENTS = "environments.documents.environment:Documents"
NEMO_GYM = "environments.nemo_gym.environment:NemoGym"
Url = Annotated[str, Field(pattern=r"^https?://[^/\s]+")]


class Tools(Section):
    max_turns: PositiveInt = 60
    """The most replies in an episode of a [tool environment](tools.md). It is then graded as it stands."""
    max_result_chars: Annotated[int, Field(ge=200)] = 20_000
    """A longer result loses its middle."""
    call_timeout_sec: PositiveFloat = 60
    """For one call. The model is told that it ran out."""
    episode_timeout_sec: PositiveFloat = 1800
    """For all turns. After it, the episode ends in `AgentTimeoutError`."""


class Documents(Section):
    reward: Literal["all_pass", "pass_fraction"] = "pass_fraction"
    """1 only if every criterion passes, which is the benchmark's score; or the share that pass."""
    max_judged_chars: Annotated[int, Field(ge=200)] = 200_000
    """The judge reads this much of a criterion's deliverables, shared evenly among them."""


class NemoGym(Section):
    head_url: Url = "http://127.0.0.1:11000"
    """Gym's head server, which knows where the agents are. It is not asked if `agent_urls` is given."""
    agent_urls: dict[str, Url] = {}
    """Agent servers by name. If there is only one, it also takes the rows that name none."""
    policy_host: str = "127.0.0.1"
    """Where the run listens for Gym's model server: an address of a node that has a rollout worker."""
    policy_port: Annotated[int, Field(ge=1, le=65535)] = 11001
    """Gym's `policy_base_url` must be `http://<policy_host>:<policy_port>/v1`."""
    timeout_sec: PositiveFloat = 1800
    """For one episode, with its verification."""

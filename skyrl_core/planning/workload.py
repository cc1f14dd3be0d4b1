"""What episodes, steps and syncs cost: as stated, or as an earlier run measured them."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from skyrl_core.config.base import user_path
from skyrl_core.config.plan import Plan as PlanSettings
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.planning.model import context_window, planned_model
from skyrl_core.storage.reader import Record, RunReader
from skyrl_core.storage.run_files import GROUPS_FILE, METRICS_FILE

_STATED_GROUPS = 500
# An episode that ran out of time would have gone on, and nobody knows for how long.
_UNFINISHED_FACTOR = 1.5


@dataclass(frozen=True)
class EpisodeCost:
    """The time and the tokens that one episode takes. Its time limit covers generating and acting."""

    generating_sec: float
    """The time that it waits for an engine which has no other request."""
    acting_sec: float
    other_sec: float
    """The time for starting, verifying and retrying."""
    tokens: int


@dataclass(frozen=True)
class GroupCost:
    """The costs of one group's episodes."""

    episodes: list[EpisodeCost]
    fails: bool = False
    """Whether the group is dropped at its end, with nothing to train on."""


@dataclass(frozen=True, eq=False)
class Workload:
    """The costs that a simulation draws from."""

    groups: list[GroupCost]
    learner_tokens_per_sec: float
    """The speed of one rank."""
    sync_sec: float
    startup_sec: float
    source: str
    """A sentence that tells the user where these numbers come from."""

    @property
    def mean_cached_tokens(self) -> float:
        """The KV cache that a running episode takes. It grows, so on average it holds half of its final length."""
        mean_tokens = fmean(episode.tokens for group in self.groups for episode in group.episodes)
        return max(mean_tokens / 2, 1)


def slowdown(requests: float, half_speed_requests: float) -> float:
    """Returns how many times longer a request takes on an engine that runs `requests` of them than on an idle one.

    A decoding step reads the weights once, and then each request's keys and values.
    """
    return 1 + max(requests - 1, 0) / half_speed_requests


def find_workload(config: Config) -> Workload:
    """Returns the costs that the run `plan.from_run` measured, or else those that the `plan` settings state."""
    plan = config.plan
    if plan.from_run:
        folder = user_path(plan.from_run)
        try:
            return _measured(RunReader(folder), plan.half_speed_requests)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"plan.from_run: {folder} cannot be read as a run: {error}") from None
    if plan.episode_sec is None:
        raise UserError("Give plan.from_run=FOLDER, or a typical episode's time as plan.episode_sec=SECONDS")
    tokens = plan.episode_tokens or context_window(config) // 2
    operations = planned_model(config).operations_per_token(tokens)
    return _stated(
        plan,
        median_sec=plan.episode_sec,
        tokens=tokens,
        speed=plan.learner_tokens_per_sec or plan.learner_mfu * plan.gpu_tflops * 1e12 / operations,
        group_size=config.generator.n_samples_per_prompt,
    )


def _stated(plan: PlanSettings, median_sec: float, tokens: int, speed: float, group_size: int) -> Workload:
    rng = random.Random(0)
    share = plan.generating_share

    def episode() -> EpisodeCost:
        seconds = rng.lognormvariate(math.log(median_sec), plan.episode_spread)
        return EpisodeCost(generating_sec=seconds * share, acting_sec=seconds * (1 - share), other_sec=0, tokens=tokens)

    source = (
        f"Episodes take a median of {median_sec:g} s on an idle engine (log-normal, spread {plan.episode_spread:g}), "
        f"{share:.0%} of it generating, and have {tokens} tokens"
    )
    return Workload(
        groups=[GroupCost([episode() for _ in range(group_size)]) for _ in range(_STATED_GROUPS)],
        learner_tokens_per_sec=speed,
        sync_sec=plan.sync_sec,
        startup_sec=plan.startup_sec,
        source=source,
    )


def _measured(run: RunReader, half_speed_requests: float) -> Workload:
    steps = [row for row in _undamaged(run.metric_lines(), METRICS_FILE) if "timing/sync" in row]
    groups = [group for group in _undamaged(run.group_lines(), GROUPS_FILE) if group["seconds"]]
    if not steps or not groups:
        raise ValueError("it has not finished a step")
    placement = run.config["trainer"]["placement"]
    ranks = placement["policy_num_nodes"] * placement["policy_num_gpus_per_node"]
    engines = run.config["generator"]["num_inference_engines"]
    # By Little's law, the requests that an engine had on average.
    generating = sum(seconds.get("generating", 0) for group in groups for seconds in group["seconds"])
    requests = generating / sum(row["timing/step"] for row in steps) / engines
    engine_slowdown = slowdown(requests, half_speed_requests)

    train_sec = {row["step"]: row["timing/train"] for row in steps[1:] or steps}  # the first step pays for warming up
    trained_tokens = sum(sum(group["lengths"]) for group in groups if group["step"] in train_sec)
    source = (
        f"Episodes are drawn from the {len(groups)} groups of {run.path}, "
        f"which ran at {requests:.1f} requests an engine"
    )
    return Workload(
        groups=[_group_cost(group, engine_slowdown) for group in groups],
        learner_tokens_per_sec=max(trained_tokens, 1) / sum(train_sec.values()) / ranks,
        sync_sec=median(row["timing/step"] - row["timing/wait"] - row["timing/train"] for row in steps),
        startup_sec=next((row["timing/startup"] for row in steps if "timing/startup" in row), 0),
        source=source,
    )


def _undamaged(lines: Iterable[Record | None], file_name: str) -> list[Record]:
    """Returns a log's lines, and refuses one with a gap, which would skew the rates. The last may be unfinished."""
    records = list(lines)
    if None in records[:-1]:
        raise ValueError(f"{file_name} has a damaged line")
    return [record for record in records if record]


def _group_cost(group: Record, engine_slowdown: float) -> GroupCost:
    """Turns a line of `groups.jsonl` into the costs that the group would have had on an idle engine."""
    episodes = []
    for seconds, tokens, error in zip(group["seconds"], group["lengths"], group["errors"], strict=False):
        factor = _UNFINISHED_FACTOR if error == "AgentTimeoutError" else 1
        cost = EpisodeCost(
            generating_sec=seconds.get("generating", 0) / engine_slowdown * factor,
            acting_sec=seconds.get("acting", 0) * factor,
            other_sec=sum(seconds.get(phase, 0) for phase in ("starting", "verifying", "retrying")),
            tokens=tokens,
        )
        episodes.append(cost)
    return GroupCost(episodes, fails=group["reason"] in ("all_masked", "nothing_sampled"))

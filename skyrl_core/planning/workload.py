"""What episodes, steps and syncs cost: as stated, or as an earlier run measured them."""

import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import yaml

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError

_STATED_GROUPS = 500
# An episode that ran out of time would have gone on, and nobody knows for how long.
_UNFINISHED_FACTOR = 1.5


@dataclass(frozen=True)
class EpisodeCost:
    generating_sec: float
    """On an idle engine."""
    acting_sec: float
    """The time limit covers these two."""
    other_sec: float
    tokens: int


@dataclass(frozen=True)
class GroupCost:
    episodes: list[EpisodeCost]
    fails: bool = False


@dataclass(frozen=True, eq=False)
class Workload:
    groups: list[GroupCost]
    learner_tokens_per_sec: float
    """For each rank."""
    sync_sec: float
    startup_sec: float
    source: str

    @property
    def mean_tokens(self) -> float:
        return fmean(episode.tokens for group in self.groups for episode in group.episodes)


def context_window(config: Config) -> int:
    return config.generator.engine_init_kwargs.max_model_len or config.terminal_bench_config.model_info.max_input_tokens


def slowdown(requests: float, half_speed_requests: float) -> float:
    """A decoding step reads the weights once, and then each request's keys and values."""
    return 1 + max(requests - 1, 0) / half_speed_requests


def find_workload(config: Config) -> Workload:
    if config.plan.from_run:
        folder = user_path(config.plan.from_run)
        try:
            return _measured(folder, config.plan.half_speed_requests)
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"plan.from_run: {folder} cannot be read as a run: {error}") from None
    if config.plan.episode_sec is None:
        raise UserError("Give plan.from_run=FOLDER, or a typical episode's time as plan.episode_sec=SECONDS")
    return _stated(config, config.plan.episode_sec)


def _stated(config: Config, median_sec: float) -> Workload:
    plan, rng = config.plan, random.Random(0)
    tokens, share = plan.episode_tokens or context_window(config) // 2, plan.generating_share

    def episode() -> EpisodeCost:
        seconds = rng.lognormvariate(math.log(median_sec), plan.episode_spread)
        return EpisodeCost(seconds * share, seconds * (1 - share), 0, tokens)

    size = config.generator.n_samples_per_prompt
    groups = [GroupCost([episode() for _ in range(size)]) for _ in range(_STATED_GROUPS)]
    speed = plan.learner_tokens_per_sec or plan.learner_mfu * plan.gpu_tflops * 1e12 / (6 * plan.parameters)
    source = (
        f"Episodes take a median of {median_sec:g} s on an idle engine (log-normal, spread {plan.episode_spread:g}), "
        f"{share:.0%} of it generating, and have {tokens} tokens"
    )
    return Workload(groups, speed, plan.sync_sec, plan.startup_sec, source)


def _lines(path: Path) -> list[dict[str, Any]]:
    """A live run's last line may be unfinished."""
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n")[:-1] if line.strip()]


def _measured(folder: Path, half_speed_requests: float) -> Workload:
    earlier = yaml.safe_load((folder / "config.yaml").read_bytes())
    steps = [row for row in _lines(folder / "metrics.jsonl") if "timing/sync" in row]
    groups = [group for group in _lines(folder / "groups.jsonl") if group["seconds"]]
    if not steps:
        raise ValueError("it has not finished a step")
    placement = earlier["trainer"]["placement"]
    ranks = placement["policy_num_nodes"] * placement["policy_num_gpus_per_node"]
    # By Little's law, the requests that an engine had on average.
    generating = sum(seconds.get("generating", 0) for group in groups for seconds in group["seconds"])
    requests = generating / sum(row["timing/step"] for row in steps) / earlier["generator"]["num_inference_engines"]
    load = slowdown(requests, half_speed_requests)

    def cost(seconds: dict[str, float], tokens: int, error: str | None) -> EpisodeCost:
        whole = _UNFINISHED_FACTOR if error == "AgentTimeoutError" else 1
        other = sum(seconds.get(phase, 0) for phase in ("starting", "verifying", "retrying"))
        return EpisodeCost(seconds.get("generating", 0) / load * whole, seconds.get("acting", 0) * whole, other, tokens)

    costs = [
        GroupCost(
            list(map(cost, group["seconds"], group["lengths"], group["errors"])),
            group["reason"] in ("all_masked", "nothing_sampled"),
        )
        for group in groups
    ]
    warm = {row["step"]: row["timing/train"] for row in steps[1:] or steps}  # the first step pays for warming up
    tokens = sum(sum(group["lengths"]) for group in groups if group["step"] in warm)
    return Workload(
        costs,
        max(tokens, 1) / sum(warm.values()) / ranks,
        median(row["timing/step"] - row["timing/wait"] - row["timing/train"] for row in steps),
        next((row["timing/startup"] for row in steps if "timing/startup" in row), 0),
        f"Episodes are drawn from the {len(costs)} groups of {folder}, which ran at {requests:.1f} requests an engine",
    )

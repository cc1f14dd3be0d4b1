"""Simulates variants of a set-up, to find its bottleneck and a better way to use the same GPUs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from skyrl_core.planning.simulation import Prediction, Setup, simulate
from skyrl_core.planning.workload import Workload

MAX_GROUPS_IN_SEARCH = 16
_MAX_STEPS_IN_SEARCH = 40
# A change must speed the run up by this factor to be worth naming.
_MIN_GAIN = 1.05
# A proposal may have this share of timeouts, even if the config has fewer.
_TOLERATED_TIMEOUTS = 0.05
_SLOT_FACTORS = (0.3, 0.7, 1.5)


@dataclass(frozen=True)
class Bottleneck:
    """What holds a run back most."""

    name: str
    gains: dict[str, float]
    """For each resource, the factor by which twice as much of it speeds the run up."""


@dataclass(frozen=True)
class SplitRules:
    """The rules for splitting GPUs between the learner and the engines."""

    movable: bool
    """Whether GPUs can change sides at all. They cannot with remote or colocated engines."""
    gpus_per_node: int
    gpus_per_engine: int
    suits_learner: Callable[[int], bool]
    """Whether this many ranks form the learner's mesh, and have the memory for it."""


def find_bottleneck(setup: Setup, workload: Workload) -> Bottleneck:
    """Doubles each resource in turn, and names the one that speeds the run up most."""
    doubled = {
        "learner": replace(setup, ranks=2 * setup.ranks),
        "engines": replace(setup, engines=2 * setup.engines),
        "concurrency": replace(setup, slots=2 * setup.slots, parallel_groups=2 * setup.parallel_groups),
        "staleness bound": replace(setup, max_staleness=2 * setup.max_staleness or 1),
    }
    now = _simulate_briefly(setup, workload)
    gains = {
        resource: _simulate_briefly(variant, workload).steps_per_hour / now.steps_per_hour
        for resource, variant in doubled.items()
    }
    best = max(gains, key=gains.__getitem__)
    if now.timed_out > 0.5:
        name = "the agent's time limit"
    elif gains[best] >= _MIN_GAIN:
        name = f"the {best}"
    else:
        name = "no single resource"
    return Bottleneck(name=name, gains=gains)


def find_better_setup(setup: Setup, workload: Workload, rules: SplitRules) -> Setup:
    """Climbs to more steps an hour without more timeouts. Batch and staleness stay, since they shape learning."""
    gpus = int(setup.ranks + setup.engines * rules.gpus_per_engine)
    max_timed_out = max(_simulate_briefly(setup, workload).timed_out, _TOLERATED_TIMEOUTS)

    def score(option: Setup) -> float:
        prediction = _simulate_briefly(option, workload)
        if prediction.timed_out > max_timed_out:
            return 0.0
        # A step of cut episodes is quick, and teaches little.
        return prediction.steps_per_hour * (1 - prediction.timed_out) ** 2

    best = setup
    scores = {setup: score(setup)}
    while True:
        neighbours = _other_slot_counts(best) + _other_splits(best, gpus, rules)
        scores |= {option: score(option) for option in neighbours if option not in scores}
        better = max(scores, key=scores.__getitem__)
        if scores[better] <= scores[best] * _MIN_GAIN:
            return best
        best = better


@lru_cache(maxsize=64)
def _simulate_briefly(setup: Setup, workload: Workload) -> Prediction:
    small = replace(setup.shrunk(MAX_GROUPS_IN_SEARCH), steps=min(setup.steps, _MAX_STEPS_IN_SEARCH))
    return simulate(small, workload)


def _other_slot_counts(setup: Setup) -> list[Setup]:
    """Returns variants that run fewer or more episodes at once."""
    options = []
    for factor in _SLOT_FACTORS:
        slots = max(round(setup.slots * factor), setup.group_size)
        # A group holds its place until its slowest episode ends, so it takes more groups than would fill the slots.
        parallel_groups = max(setup.parallel_groups, 2 * slots // setup.group_size)
        options.append(replace(setup, slots=slots, parallel_groups=parallel_groups))
    return options


def _other_splits(setup: Setup, gpus: int, rules: SplitRules) -> list[Setup]:
    """Returns variants in which the learner has about a third fewer or more nodes, and the engines the other GPUs."""
    if not rules.movable:
        return []
    nodes = int(setup.ranks) // rules.gpus_per_node
    change = max(nodes // 3, 1)
    options = []
    for ranks in {(nodes - change) * rules.gpus_per_node, (nodes + change) * rules.gpus_per_node}:
        engines = (gpus - ranks) // rules.gpus_per_engine
        if ranks > 0 and engines > 0 and rules.suits_learner(ranks):
            options.append(replace(setup, ranks=ranks, engines=engines))
    return options

"""Whether an episode's ending is passed through, scored zero or masked. Our faults are never the model's."""

import math
from dataclasses import replace

from skyrl_core.algorithms.rewards import as_reward
from skyrl_core.config.terminal_bench import Harbor
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.trajectory import GROUP_DEADLINE, NON_FINITE_REWARD, SOURCE_ERRORS, Branch, Episode, Treatment

# A timeout is ours if syncs or lost engines held the attempt for more than this share of its limit.
_MOST_HELD_SHARE = 0.1
_SPARE_THE_GROUP = (None, GROUP_DEADLINE, NON_FINITE_REWARD, *SOURCE_ERRORS.values())


def judge(outcome: Outcome, branches: list[Branch], rules: Harbor, *, gateway_fault: bool, held_sec: float) -> Episode:
    failure, reward = outcome.failure, None if outcome.reward is None else as_reward(outcome.reward)
    error = failure.lineage[0] if failure else None
    if failure:
        treatment = _treatment(failure, rules, gateway_fault, held_sec)
    elif gateway_fault:  # the agent swallowed the error, and was scored on an episode that we cut short
        treatment, error = "mask", "GatewayError"
    else:
        treatment = "passthrough"

    if treatment == "zero":
        return Episode(branches, 0.0, "zero", error)
    if treatment == "mask":
        return Episode(branches, None, "mask", error)
    if reward is None or not math.isfinite(reward):
        return Episode(branches, None, "mask", error or ("NoReward" if reward is None else NON_FINITE_REWARD))
    return Episode(branches, reward, "passthrough", error)


def timed_out_while_held(failure: Failure, held_sec: float) -> bool:
    return failure.time_limit_sec is not None and held_sec > _MOST_HELD_SHARE * failure.time_limit_sec


def _treatment(failure: Failure, rules: Harbor, gateway_fault: bool, held_sec: float) -> Treatment:
    ours = gateway_fault or failure.infrastructure
    if (failure.time_limit_sec is not None and ours) or timed_out_while_held(failure, held_sec):
        return "mask"
    if failure.out_of_budget and gateway_fault:  # its last request was ours to fail, whatever the agent made of that
        return "mask"
    return listed_treatment(replace(failure, infrastructure=ours), rules)


def listed_treatment(failure: Failure, rules: Harbor) -> Treatment:
    """What the config says of this error."""
    if not rules.enable_error_classification:
        return "mask"
    listed: dict[Treatment, list[str]] = {
        "passthrough": rules.passthrough_exceptions,
        "mask": rules.mask_exceptions,
        "zero": rules.zero_exceptions,
    }
    for name in failure.lineage:
        for treatment, names in listed.items():
            if name in names:
                return treatment
    return "mask" if failure.infrastructure else rules.default_error_treatment


def judge_group(episodes: list[Episode], rules: Harbor) -> list[Episode]:
    """Without error classification, one error of a trial masks its whole group."""
    if rules.enable_error_classification or all(episode.error in _SPARE_THE_GROUP for episode in episodes):
        return episodes
    return [replace(episode, reward=None, treatment="mask") for episode in episodes]

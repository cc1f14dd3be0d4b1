"""From a group's rewards to its advantages."""

import math
import statistics
from collections.abc import Sequence

_STD_FLOOR = 1e-9


def rloo_n(rewards: Sequence[float | None], min_group_size: int) -> list[float]:
    """Each reward minus the mean of the others. None is a masked episode: it gets 0 and moves no baseline."""
    valid = [reward for reward in rewards if reward is not None]
    # Equal rewards are tested for directly, because rounding would leave advantages that are not quite zero.
    if len(valid) < min_group_size or len(set(valid)) < 2:
        return [0.0] * len(rewards)
    total = math.fsum(valid)
    return [0.0 if reward is None else reward - (total - reward) / (len(valid) - 1) for reward in rewards]


def grpo(rewards: Sequence[float | None], norm_by_std: bool) -> list[float]:
    """Each reward minus the group's mean, perhaps over its sample standard deviation. None is as in `rloo_n`."""
    valid = [reward for reward in rewards if reward is not None]
    if len(set(valid)) < 2:
        return [0.0] * len(rewards)
    mean, scale = statistics.fmean(valid), statistics.stdev(valid) + _STD_FLOOR if norm_by_std else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]

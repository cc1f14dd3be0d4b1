"""From a group's rewards to its advantages."""

import math
from collections.abc import Sequence


def rloo_n(rewards: Sequence[float | None], min_group_size: int) -> list[float]:
    """Each reward minus the mean of the others. None is a masked episode: it gets 0 and moves no baseline."""
    valid = [reward for reward in rewards if reward is not None]
    # Equal rewards are tested for directly, because rounding would leave advantages that are not quite zero.
    if len(valid) < min_group_size or len(set(valid)) < 2:
        return [0.0] * len(rewards)
    total = math.fsum(valid)
    return [0.0 if reward is None else reward - (total - reward) / (len(valid) - 1) for reward in rewards]

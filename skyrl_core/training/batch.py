"""Plans a step from the groups' summaries alone. The ranks read the tokens themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_core.algorithms.advantages import rloo_n
from skyrl_core.algorithms.reductions import token_weights
from skyrl_core.config.schema import Algorithm
from skyrl_core.trajectory import GroupSummary


@dataclass(frozen=True)
class PlannedEpisode:
    path: str
    index: int
    length: int
    advantage: float
    token_weight: float


RankPlan = list[list[PlannedEpisode]]
"""A rank's micro-batches."""


def weigh_episodes(groups: Sequence[GroupSummary], algorithm: Algorithm, context_window: int) -> list[PlannedEpisode]:
    """The episodes that have tokens to train."""
    unmasked = []
    for group in groups:
        advantages = rloo_n([episode.reward for episode in group.episodes], algorithm.rloo_n_min_group_size)
        for index, (episode, advantage) in enumerate(zip(group.episodes, advantages, strict=True)):
            if episode.treatment != "mask":
                unmasked.append((str(group.path), index, episode, advantage))
    weights = token_weights(
        algorithm.loss_reduction,
        [episode.trained_tokens for _, _, episode, _ in unmasked],
        [advantage for *_, advantage in unmasked],
        context_window,
    )
    return [
        PlannedEpisode(path, index, episode.length, advantage, weight)
        for (path, index, episode, advantage), weight in zip(unmasked, weights, strict=True)
        if episode.trained_tokens
    ]


def deal(episodes: Sequence[PlannedEpisode], ranks: int, micro_batch_size: int) -> list[RankPlan]:
    """Gives every rank equally many micro-batches, some perhaps empty, and about equally many tokens in each.

    Ranks wait for each other in every micro-batch, so it is those that must match, not only their sums.
    """
    longest_first = sorted(episodes, key=lambda episode: -episode.length)
    rounds = -(-len(episodes) // (ranks * micro_batch_size))
    plans: list[RankPlan] = [[] for _ in range(ranks)]
    for start in range(0, rounds * ranks * micro_batch_size, ranks * micro_batch_size):
        members = longest_first[start : start + ranks * micro_batch_size]
        for rank, plan in enumerate(plans):
            # Back and forth, so that no rank always gets the longer ones.
            plan.append(members[rank :: 2 * ranks] + members[2 * ranks - 1 - rank :: 2 * ranks])
    return plans

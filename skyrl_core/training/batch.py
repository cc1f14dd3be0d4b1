"""Plans a step from the groups' summaries alone. The ranks read the tokens themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

from skyrl_core.algorithms.advantages import grpo, rloo_n
from skyrl_core.algorithms.reductions import token_weights
from skyrl_core.config.trainer import Algorithm, Trainer
from skyrl_core.trajectory import GroupSummary


@dataclass(frozen=True)
class PlannedEpisode:
    path: str
    index: int
    length: int
    advantage: float
    token_weight: float
    kl_weight: float
    entropy_weight: float


RankPlan = list[list[PlannedEpisode]]
"""A rank's micro-batches of one update."""


def plan_step(groups: Sequence[GroupSummary], trainer: Trainer, ranks: int, window: int) -> list[list[RankPlan]]:
    """Each rank's mini-batches. A mini-batch is whole groups, the oldest first, and has its own denominators."""
    algorithm, mini_batches = trainer.algorithm, []
    regularised = algorithm.use_entropy_loss or (algorithm.use_kl_loss and algorithm.kl_loss_coef > 0)
    every_episode_counts = regularised or not trainer.skip_zero_advantages
    for members in batched(groups, trainer.policy_mini_batch_size or len(groups)):
        episodes = weigh_episodes(members, algorithm, window)
        if not every_episode_counts:
            # One always runs: AdamW's momentum moves the weights on a zero gradient too.
            episodes = [episode for episode in episodes if episode.advantage] or episodes[:1]
        mini_batches.append(deal(episodes, ranks, trainer.micro_train_batch_size_per_gpu))
    return [list(plans) for plans in zip(*mini_batches, strict=True)]


def _advantages(group: GroupSummary, algorithm: Algorithm) -> list[float]:
    rewards = [episode.reward for episode in group.episodes]
    if algorithm.advantage_estimator == "grpo":
        return grpo(rewards, algorithm.grpo_norm_by_std)
    return rloo_n(rewards, algorithm.rloo_n_min_group_size)


def has_signal(group: GroupSummary, algorithm: Algorithm) -> bool:
    pairs = zip(group.episodes, _advantages(group, algorithm), strict=True)
    return any(advantage and episode.trained_tokens for episode, advantage in pairs)


def weigh_episodes(groups: Sequence[GroupSummary], algorithm: Algorithm, context_window: int) -> list[PlannedEpisode]:
    """The episodes that have tokens to train."""
    unmasked = []
    for group in groups:
        for index, (episode, advantage) in enumerate(zip(group.episodes, _advantages(group, algorithm), strict=True)):
            if episode.treatment != "mask":
                unmasked.append((str(group.path), index, episode, advantage))
    tokens, advantages = [row[2].trained_tokens for row in unmasked], [row[3] for row in unmasked]
    # Of the policy loss, the KL term and the entropy.
    reductions = (algorithm.loss_reduction, "sequence_mean", "token_mean")
    weights = [token_weights(reduction, tokens, advantages, context_window) for reduction in reductions]
    return [
        PlannedEpisode(path, index, episode.length, advantage, *episode_weights)
        for (path, index, episode, advantage), *episode_weights in zip(unmasked, *weights, strict=True)
        if episode.trained_tokens
    ]


def deal(episodes: Sequence[PlannedEpisode], ranks: int, micro_batch_size: int) -> list[RankPlan]:
    """Gives every rank equally many micro-batches, some perhaps empty.

    A group stays together where it can, for its shared prompt. Ranks wait for each other in every micro-batch, so
    those of similar size run side by side.
    """
    rounds = -(-len(episodes) // (ranks * micro_batch_size))
    count = rounds * ranks
    cuts = [len(episodes) * index // count for index in range(count + 1)] if count else []
    batches = [list(episodes[start:end]) for start, end in pairwise(cuts)]
    batches.sort(key=lambda batch: -sum(episode.length for episode in batch))
    return [batches[rank::ranks] for rank in range(ranks)]

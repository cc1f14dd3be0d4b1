"""Plans a step from the groups' summaries alone. The ranks read the tokens themselves."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from types import MappingProxyType
from typing import NamedTuple

from skyrl_core.algorithms.advantages import find_estimator, group_advantages
from skyrl_core.algorithms.reductions import regulariser_reductions, token_weights
from skyrl_core.algorithms.schedules import learning_rate_share
from skyrl_core.config.algorithm import Algorithm
from skyrl_core.config.learner_models import Optimizer
from skyrl_core.config.trainer import Trainer
from skyrl_core.trajectory import EpisodeSummary, GroupSummary, TeacherTerm

TeacherTerms = Mapping[str, TeacherTerm]
"""The term of each source that has a teacher, by the source's name."""
NO_TEACHERS: TeacherTerms = MappingProxyType({})
# The learner's tree compares this many tokens at a time, so it may leave the end of a common prefix unshared.
_UNSHARED_TOKENS = 8
MAX_KEY_COPIES = 8
"""Attention copies a shared prefix's keys for each branch. A room allows for this many keys for each token."""


@dataclass(frozen=True)
class PlannedEpisode:
    """One episode of a micro-batch: where a rank finds its tokens, and how they count in the loss."""

    path: str
    """The spooled group's file."""
    index: int
    """The episode's place in that group."""
    length: int
    """The tokens that it takes in a micro-batch."""
    advantage: float
    token_weight: float
    """The weight of each of its tokens in the policy loss. The next two are those in the regularisers."""
    kl_weight: float
    entropy_weight: float
    branches: int = 1
    teacher: TeacherTerm | None = None
    shared_tokens: int = 0
    """Each branch begins with this many tokens that its whole group has, and that a micro-batch holds only once."""


@dataclass(frozen=True)
class Room:
    """The passes for which a rank's GPU is predicted to have memory."""

    tokens: int
    """It is less than a window where that has no room to spare. Only an episode that is longer makes a larger pass."""
    forward_tokens: int
    """The tokens of a pass without a gradient."""
    is_selective: bool = False
    """There is also room for selective checkpointing."""
    counts_prefixes_once: bool = False


class PassLimits(NamedTuple):
    """The most tokens in a pass with a gradient, and in one without."""

    tokens: int
    forward_tokens: int


@dataclass(frozen=True)
class LearningRates:
    """The learning rates of one step."""

    policy: float
    critic: float = 0.0


RankPlan = list[list[PlannedEpisode]]
"""A rank's micro-batches of one update."""


def plan_step(
    groups: Sequence[GroupSummary],
    trainer: Trainer,
    ranks: int,
    window: int,
    *,
    padded: bool = False,
    teachers: TeacherTerms = NO_TEACHERS,
    room: Room | None = None,
) -> list[list[RankPlan]]:
    """Returns each rank's mini-batches. A mini-batch is whole groups, oldest first, and has its own denominators."""
    algorithm = trainer.algorithm
    regularised = algorithm.use_entropy_loss or (algorithm.use_kl_loss and algorithm.kl_loss_coef > 0)
    every_episode_counts = regularised or algorithm.has_token_advantages or not trainer.skip_zero_advantages
    mini_batches = []
    for members in batched(groups, trainer.policy_mini_batch_size or len(groups)):
        episodes = weigh_episodes(members, algorithm, window, teachers)
        if not every_episode_counts:
            # One always runs: AdamW's momentum moves the weights on a zero gradient too.
            episodes = [episode for episode in episodes if episode.advantage or episode.teacher] or episodes[:1]
        if room and room.counts_prefixes_once and not padded:
            shared = {group.path: max(group.common_tokens - _UNSHARED_TOKENS, 0) for group in members}
            episodes = [replace(episode, shared_tokens=shared[episode.path]) for episode in episodes]
        mini_batches.append(plan_update(episodes, trainer, ranks, window, padded=padded, room=room))
    return [list(plans) for plans in zip(*mini_batches, strict=True)]


def plan_update(
    episodes: Sequence[PlannedEpisode],
    trainer: Trainer,
    ranks: int,
    window: int,
    *,
    padded: bool,
    room: Room | None = None,
) -> list[RankPlan]:
    """Returns each rank's micro-batches of one update. The ranks of a sequence-parallel group get the same."""
    # An episode of many branches can be longer than any window. The learner spreads its micro-batch over passes.
    longest = min(max((episode.length for episode in episodes), default=0), window)
    if padded:
        episodes = [replace(episode, length=episode.branches * longest) for episode in episodes]
    sp_size = trainer.policy_mesh.ranks_per_row
    budget = _token_budget(trainer, longest, room)
    if room and budget > room.tokens:  # there is no memory for the copies of more keys
        episodes = [replace(episode, shared_tokens=0) for episode in episodes]
    plans = balance_micro_batches(episodes, ranks // sp_size, budget)
    return [plan for plan in plans for _ in range(sp_size)]


def scheduled_rates(trainer: Trainer, step: int, total_steps: int, policy_scale: float = 1.0) -> LearningRates:
    """Returns the rates that the schedules give this step, which counts from 1."""

    def rate(optimizer: Optimizer) -> float:
        return optimizer.lr * learning_rate_share(optimizer.scheduler, step, optimizer.num_warmup_steps, total_steps)

    return LearningRates(
        policy=rate(trainer.policy.optimizer_config) * policy_scale, critic=rate(trainer.critic.optimizer_config)
    )


def _token_budget(trainer: Trainer, longest: int, room: Room | None) -> int:
    """Returns the most tokens in a micro-batch, which is always enough for the longest episode.

    Memory fills in for either of the two limits that the config leaves open.
    """
    rows = trainer.micro_train_batch_size_per_gpu
    limits = [trainer.max_micro_batch_tokens] if trainer.max_micro_batch_tokens else []
    if rows or not room:
        limits.append((rows or 1) * longest)
    if room and len(limits) < 2:
        limits.append(room.tokens)
    return max(min(limits), longest)


def pass_limits(trainer: Trainer, window: int, room: Room | None = None) -> PassLimits:
    """Returns the sizes beyond which the learner spreads a micro-batch over several passes."""
    tokens = sum(longest_micro_batch(trainer, window, room))
    forward_tokens = trainer.micro_forward_batch_size_per_gpu * window
    if room:
        forward_tokens = min(forward_tokens, room.forward_tokens)
    return PassLimits(tokens, max(tokens, forward_tokens))


def longest_micro_batch(trainer: Trainer, window: int, room: Room | None = None) -> list[int]:
    """Returns the lengths of the episodes in the micro-batch that would take the most memory."""
    full_windows, rest = divmod(_token_budget(trainer, window, room), window)
    lengths = [window] * full_windows
    if rest > 1:  # an episode has at least a prompt and a sampled token
        lengths.append(rest)
    return lengths


def episode_advantages(
    rewards: Sequence[float | None], algorithm: Algorithm, teacher: TeacherTerm | None
) -> list[float]:
    """Returns what the rewards of a group, None where masked, give each of its episodes."""
    if teacher and teacher.replaces_reward:
        return [0.0] * len(rewards)
    estimator = find_estimator(
        algorithm.advantage_estimator,
        norm_by_std=algorithm.grpo_norm_by_std,
        min_group_size=algorithm.rloo_n_min_group_size,
        kwargs=algorithm.estimator_kwargs,
    )
    return group_advantages(rewards, estimator, algorithm.reward_clip)


def _advantages(group: GroupSummary, algorithm: Algorithm, teacher: TeacherTerm | None) -> list[float]:
    return episode_advantages([episode.reward for episode in group.episodes], algorithm, teacher)


def has_signal(group: GroupSummary, algorithm: Algorithm, teachers: TeacherTerms = NO_TEACHERS) -> bool:
    """Says whether any trained token of the group has an advantage other than 0, or may get one from its own text."""
    if group.source in teachers or algorithm.token_estimator:
        return any(episode.trained_tokens for episode in group.episodes)
    pairs = zip(group.episodes, _advantages(group, algorithm, None), strict=True)
    return any(advantage and episode.trained_tokens for episode, advantage in pairs)


def groups_with_signal(
    groups: Sequence[GroupSummary], algorithm: Algorithm, teachers: TeacherTerms = NO_TEACHERS
) -> int:
    """Counts the groups that teach something. Under `reinforce`, whitening leaves nothing of equal rewards."""
    rewards = {episode.reward for group in groups for episode in group.episodes} - {None}
    if algorithm.advantage_estimator == "reinforce" and len(rewards) < 2:
        groups = [group for group in groups if group.source in teachers]
    return sum(has_signal(group, algorithm, teachers) for group in groups)


class _Unmasked(NamedTuple):
    """An episode that counts in a mini-batch's denominators, and where the ranks find it."""

    path: str
    place: int
    summary: EpisodeSummary
    advantage: float
    teacher: TeacherTerm | None


def weigh_episodes(
    groups: Sequence[GroupSummary], algorithm: Algorithm, context_window: int, teachers: TeacherTerms = NO_TEACHERS
) -> list[PlannedEpisode]:
    """Returns a mini-batch's episodes that have tokens to train, with their advantages and loss weights."""
    unmasked = []
    for group in groups:
        teacher = teachers.get(group.source)
        pairs = zip(group.episodes, _advantages(group, algorithm, teacher), strict=True)
        unmasked += [
            _Unmasked(path=str(group.path), place=index, summary=episode, advantage=advantage, teacher=teacher)
            for index, (episode, advantage) in enumerate(pairs)
            if episode.treatment != "mask"
        ]
    tokens = [row.summary.trained_tokens for row in unmasked]
    # Advantages that the ranks finish token by token are hardly ever 0.
    advantages = [1.0 if algorithm.has_token_advantages or row.teacher else row.advantage for row in unmasked]
    kl_reduction, entropy_reduction = regulariser_reductions(algorithm.loss_reduction)
    policy_weights = token_weights(algorithm.loss_reduction, tokens, advantages, context_window)
    kl_weights = token_weights(kl_reduction, tokens, advantages, context_window)
    entropy_weights = token_weights(entropy_reduction, tokens, advantages, context_window)
    return [
        PlannedEpisode(
            path=row.path,
            index=row.place,
            length=row.summary.length,
            advantage=row.advantage,
            token_weight=policy_weights[number],
            kl_weight=kl_weights[number],
            entropy_weight=entropy_weights[number],
            branches=row.summary.branches,
            teacher=row.teacher,
        )
        for number, row in enumerate(unmasked)
        if row.summary.trained_tokens
    ]


def balance_micro_batches(episodes: Sequence[PlannedEpisode], ranks: int, budget: int) -> list[RankPlan]:
    """Gives every rank equally many micro-batches, some perhaps empty, of at most `budget` tokens or one episode.

    Episodes keep their order, so a group stays together where it can, for its shared prompt. Ranks wait for each other
    in every micro-batch, so the largest is made as small as it can be, and those of similar size run side by side.
    """
    count = math.ceil(len(_pack_bins(episodes, budget)) / ranks) * ranks
    min_capacity = bisect_left(range(budget), True, key=lambda capacity: len(_pack_bins(episodes, capacity)) <= count)
    batches = _pack_bins(episodes, min_capacity)
    batches.sort(key=lambda batch: -sum(map(_added_tokens, [None, *batch], batch)))
    batches += [[] for _ in range(count - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def _pack_bins(episodes: Sequence[PlannedEpisode], capacity: int) -> list[list[PlannedEpisode]]:
    """Packs the episodes in order (next fit) into bins of `capacity` tokens. A longer one has a bin to itself."""
    batches: list[list[PlannedEpisode]] = []
    free = -1
    for episode in episodes:
        tokens = _added_tokens(batches[-1][-1] if batches else None, episode)
        if tokens > free:
            batches.append([])
            free = capacity
            tokens = _added_tokens(None, episode)
        batches[-1].append(episode)
        free -= tokens
    return batches


def _added_tokens(previous: PlannedEpisode | None, episode: PlannedEpisode) -> int:
    """Returns by how much an episode lengthens a row that ends with `previous`, or its keys' share if that is more."""
    follows_sibling = previous is not None and previous.path == episode.path
    unshared = episode.length - episode.shared_tokens * (episode.branches - (not follows_sibling))
    return max(unshared, episode.length // MAX_KEY_COPIES)

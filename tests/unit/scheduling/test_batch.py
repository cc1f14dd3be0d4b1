"""How a step's episodes are divided into micro-batches."""

import random
from dataclasses import replace

import pytest

from skyrl_core.config.trainer import Trainer
from skyrl_core.learner.packing import Sample
from skyrl_core.learner.spreading import spread
from skyrl_core.scheduling.batch import Room, plan_step
from skyrl_core.trajectory import Episode, EpisodeSummary, GroupSummary, Reply, Turn, common_tokens
from tests.support.gradients import (
    WINDOW,
)


@pytest.mark.parametrize("padded", [False, True])
def test_an_episode_of_many_branches_does_not_enlarge_the_other_micro_batches(padded):
    episodes = [EpisodeSummary(number % 2, "passthrough", None, 100, 9) for number in range(20)]
    episodes[7] = replace(episodes[7], length=2000, branches=30)
    trainer = Trainer(micro_train_batch_size_per_gpu=2)
    ((batches,),) = plan_step([GroupSummary(episodes, 0, "")], trainer, 1, WINDOW, padded=padded)
    assert sorted(episode.index for batch in batches for episode in batch) == list(range(20))
    assert max(map(len, batches)) == 2 and [episode.index for episode in batches[0]] == [7]


def random_group(rng):
    """Returns episodes of one to three branches, whose prompts have a beginning in common."""
    prompt = rng.choices(range(99), k=rng.choice([1, 9, 40]))

    def branch():
        ids = rng.choices(range(99), k=rng.randint(1, 20))
        context = prompt + rng.choices(range(99), k=rng.choice([0, 0, 5]))
        return [Turn(context, Reply(ids, [0.0] * len(ids), [0] * len(ids), None, "stop"))]

    return [Episode([branch() for _ in range(rng.choice([1, 1, 3]))], reward=index) for index in range(4)]


@pytest.mark.parametrize("seed", range(20))
def test_filled_micro_batches_share_their_prompts_and_need_one_pass_each(seed):
    rng = random.Random(seed)
    groups = {str(number): random_group(rng) for number in range(12)}
    summaries = [
        GroupSummary([episode.summary() for episode in episodes], 0, path, common_tokens=common_tokens(episodes))
        for path, episodes in groups.items()
    ]

    def planned(room):
        return [batch for (plan,) in plan_step(summaries, Trainer(), 2, 100, room=room) for batch in plan]

    room = Room(tokens=200, forward_tokens=200, counts_prefixes_once=True)
    batches = planned(room)
    assert sum(map(len, batches)) == 48
    for batch in batches:
        samples = [Sample(groups[episode.path][episode.index].branches, 0.0, 0.0) for episode in batch]
        assert len(spread(samples, room.tokens, "tree")) == 1
    assert len(batches) < len(planned(replace(room, counts_prefixes_once=False))) < len(planned(None))


@pytest.mark.parametrize(("tokens", "episodes"), [(256, 1), (1000, 1), (2000, 9), (4000, 25)])
def test_a_room_bounds_the_tokens_and_the_copies_of_their_keys(tokens, episodes):
    """Each episode has 1,000 tokens, of which all but 20 are shared. It counts for at least an eighth of them."""
    summary = EpisodeSummary(reward=0, treatment="passthrough", error=None, length=1000, trained_tokens=20)
    group = GroupSummary([replace(summary, reward=index) for index in range(450)], 0, "", common_tokens=980)
    room = Room(tokens, tokens, counts_prefixes_once=True)
    ((batches,),) = plan_step([group], Trainer(), 1, 32768, room=room)
    assert max(map(len, batches)) == episodes


def test_a_budget_beyond_the_room_counts_every_prefix():
    summary = EpisodeSummary(reward=0, treatment="passthrough", error=None, length=1000, trained_tokens=20)
    group = GroupSummary([replace(summary, reward=index) for index in range(8)], 0, "", common_tokens=980)
    trainer = Trainer(micro_train_batch_size_per_gpu=4, max_micro_batch_tokens=4000)
    ((batches,),) = plan_step([group], trainer, 1, 32768, room=Room(2000, 2000, counts_prefixes_once=True))
    assert list(map(len, batches)) == [4, 4]

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skyrl_core.algorithms.advantages import rloo_n
from skyrl_core.algorithms.losses import LossSettings, clipped_loss
from skyrl_core.algorithms.reductions import token_weights
from skyrl_core.training.batch import PlannedEpisode, deal


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0, 0, 0], [1, -1 / 3, -1 / 3, -1 / 3]),
        ([1, None, 0, 0, 0], [1, 0, -1 / 3, -1 / 3, -1 / 3]),
        ([1, 1, 1, 1.0078125], [-0.002604167] * 3 + [0.0078125]),
    ],
)
def test_rloo_n(rewards, expected):
    assert rloo_n(rewards, 4) == pytest.approx(expected)


@pytest.mark.parametrize("rewards", [[1, 0, 0, None], [None] * 4, [0.1] * 7, [1, None, None, None]])
def test_small_or_constant_groups_get_exact_zeros(rewards):
    assert rloo_n(rewards, 4) == [0] * len(rewards)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("token_mean", [1 / 4] * 3),
        ("sequence_mean", [1 / 3, 1 / 9, 0]),
        ("seq_mean_token_sum_norm", [1 / 30] * 3),
        ("seq_mean_token_sum_norm_global", [1 / 20] * 3),
    ],
)
def test_token_weights(reduction, expected):
    assert token_weights(reduction, [1, 3, 0], [1, 0, -1], 10) == pytest.approx(expected)
    assert token_weights(reduction, [], [], 10) == []
    assert math.isfinite(token_weights(reduction, [0], [0], 10)[0])


def test_the_clip_is_asymmetric_and_stops_the_gradient():
    logprobs = torch.tensor([1.1, 1.04, 0.7, 0.85, 0.7, 1.5]).log().requires_grad_()
    advantages = torch.tensor([1.0, 1, -1, -1, 1, -1])
    token = clipped_loss(logprobs, logprobs.detach(), torch.zeros(6), advantages, LossSettings(0.2, 0.05, "sampler"))
    token.loss.sum().backward()
    assert token.loss.tolist() == pytest.approx([-1.05, -1.04, 0.8, 0.85, -0.7, 1.5])
    assert logprobs.grad.tolist() == pytest.approx([0, -1.04, 0, 0.85, -0.7, 1.5])


def test_the_importance_weight_is_truncated_and_carries_no_gradient():
    logprobs = torch.tensor([0.5, 1, 3, 1e30]).log().requires_grad_()
    clipped_loss(logprobs, logprobs.detach(), torch.zeros(4), torch.ones(4), LossSettings()).loss.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, -1, -2, -2])


@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 5), st.integers(1, 6))
def test_every_episode_is_dealt_once_and_ranks_stay_in_step(lengths, ranks, size):
    plans = deal([PlannedEpisode("", index, length, 1, 1) for index, length in enumerate(lengths)], ranks, size)
    assert sorted(e.index for plan in plans for batch in plan for e in batch) == list(range(len(lengths)))
    assert len(plans) == ranks
    for batches in zip(*plans, strict=True):
        assert max(map(len, batches)) <= size
        tokens = [sum(e.length for e in batch) for batch in batches]
        assert max(tokens) - min(tokens) <= max(lengths)

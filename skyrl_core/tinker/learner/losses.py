"""The losses of the Tinker API, made of the learner's own. Each is a sum over one datum's targets."""

from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor

from skyrl_core.algorithms.losses import LossSettings, policy_loss
from skyrl_core.learner.transfer import to_device

# The learner's loss behind each of Tinker's that has another name. `dro` adds a penalty to it.
_LEARNER_LOSSES = {"ppo": "regular", "dro": "cross_entropy"}


@dataclass(frozen=True)
class Datum:
    """One sequence of a client's request, with what to predict in it."""

    tokens: list[int]
    targets: NDArray
    """`[tokens]` or `[tokens, K]`: the ids whose logprobs are wanted after each token."""
    inputs: dict[str, NDArray]
    """What the loss reads, in the same shape."""


@dataclass(frozen=True)
class LossChoice:
    """The loss that a request names, and its `loss_fn_config`."""

    name: str
    options: dict[str, float]


def datum_loss(logprobs: Tensor, datum: Datum, choice: LossChoice) -> Tensor:
    """Returns a datum's loss as a scalar, from the flat `[targets]` logprobs."""
    columns = [torch.tensor(values).flatten() for values in datum.inputs.values()]
    inputs = dict(zip(datum.inputs, to_device(logprobs.device, *columns), strict=True))
    advantages = inputs["weights" if choice.name == "cross_entropy" else "advantages"]
    sampler = inputs.get("logprobs", torch.zeros_like(advantages))
    sampled = ((sampler != 0) | (advantages != 0)).float()  # clients pad a prompt's positions with two zeros
    counted = inputs.get("sequence_ratio_mask", sampled)

    def sequence_mean(numbers: Tensor) -> Tensor:
        return ((numbers.detach() * counted).sum() / counted.sum().clamp(min=1)).expand_as(numbers)

    low = choice.options.get("clip_low_threshold", 1.0)
    high = choice.options.get("clip_high_threshold", 1.0)
    settings = LossSettings(
        name=_LEARNER_LOSSES.get(choice.name, choice.name),
        clip_low=1 - low,
        clip_high=high - 1,
        clip_reference="sampler",
        cispo_range=(low, high),
    )
    loss = policy_loss(logprobs, logprobs.detach(), sampler, advantages, sequence_mean, settings).loss
    if choice.name == "dro":
        loss = loss + choice.options["beta"] / 2 * (logprobs - sampler) ** 2 * sampled
    return loss.sum()

"""The policy loss of each token. Every tensor is `[tokens]`."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_reference: str = "learner"
    importance_cap: float | None = 2.0
    """None turns the importance correction off."""
    kl_coefficient: float = 0.0
    entropy_coefficient: float = 0.0


@dataclass(frozen=True)
class TokenLoss:
    loss: Tensor
    clipped: Tensor
    importance: Tensor


def _ratio(logprobs: Tensor, reference: Tensor) -> Tensor:
    return (logprobs - reference).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def clipped_loss(
    logprobs: Tensor, start_logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, settings: LossSettings
) -> TokenLoss:
    """`start_logprobs` are the learner's at the start of the step, without a gradient."""
    against_sampler = settings.clip_reference == "sampler"
    ratio = _ratio(logprobs, sampler_logprobs if against_sampler else start_logprobs)
    plain = ratio * advantages
    limited = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    clipped = limited < plain
    if against_sampler or settings.importance_cap is None:
        importance = torch.ones_like(start_logprobs)
    else:
        importance = _ratio(start_logprobs, sampler_logprobs).clamp(max=settings.importance_cap)
    return TokenLoss(-torch.where(clipped, limited, plain) * importance, clipped, importance)


def k3_divergence(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    difference = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (difference.expm1() - difference).clamp(max=_MAX_KL)

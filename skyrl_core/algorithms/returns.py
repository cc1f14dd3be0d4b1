"""From an episode's number to an advantage for each token that it sampled. Observations take no time step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

_VARIANCE_FLOOR = 1e-8
_MAX_KL_ERROR = 0.2


@dataclass(frozen=True)
class ReturnSettings:
    gamma: float = 1.0
    lambd: float = 1.0
    whitens: bool = False
    norm_by_std: bool = True
    kl_coefficient: float = 0.0
    kl_estimator: str = "k3"
    kl_target: float | None = None
    """None keeps the coefficient fixed."""
    kl_horizon: int = 10000


def token_advantages(
    reward: float, penalties: Tensor, values: Tensor | None, settings: ReturnSettings
) -> tuple[Tensor, Tensor]:
    """GAE and the critic's targets, in float64. Without values, both are the discounted return."""
    rewards = -penalties.double()
    rewards[-1] += reward
    decay = settings.gamma * (1.0 if values is None else settings.lambd)
    values = torch.zeros_like(rewards) if values is None else values.double()
    errors = rewards + settings.gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    backwards = accumulate(errors.flip(0).tolist(), lambda later, error: error + decay * later)
    advantages = torch.tensor(list(backwards), dtype=torch.float64).flip(0)
    return advantages, advantages + values


def whitened(
    advantages: Sequence[Tensor], norm_by_std: bool, mean_over: Callable[[Tensor], float] | None = None
) -> list[Tensor]:
    """Over all their tokens. `mean_over` may take in those of other ranks."""
    mean_over = mean_over or (lambda numbers: numbers.mean().item())
    everything = torch.cat([torch.zeros(0, dtype=torch.float64), *advantages])
    mean = mean_over(everything)
    scale = max(mean_over((everything - mean) ** 2), _VARIANCE_FLOOR) ** 0.5 if norm_by_std else 1.0
    return [(each - mean) / scale for each in advantages]


def adapted_kl_coefficient(coefficient: float, kl: float, episodes: float, settings: ReturnSettings) -> float:
    if settings.kl_target is None:
        return coefficient
    error = min(max(kl / settings.kl_target - 1, -_MAX_KL_ERROR), _MAX_KL_ERROR)
    return coefficient * (1 + error * episodes / settings.kl_horizon)

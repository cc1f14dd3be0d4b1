"""Truncation and seeded sampling over `[requests, vocabulary]` logits."""

import random
from typing import Any

import torch
from torch import Tensor


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: Any) -> Tensor:
    """vLLM's own fallback sorts the whole vocabulary, which costs as much as a small model's forward pass."""
    if k is None and p is None:
        return logits
    best, ids = logits.topk(logits.shape[1] if k is None else int(k.max()))
    if k is not None:
        best.masked_fill_(torch.arange(best.shape[1]) >= k[:, None], -torch.inf)
    if p is not None:
        probabilities = best.softmax(-1, dtype=torch.float64)
        mass_before = probabilities.cumsum(-1) - probabilities
        best.masked_fill_((mass_before >= p[:, None]) & (p[:, None] < 1), -torch.inf)
    return logits.fill_(-torch.inf).scatter_(1, ids, best)


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draws by the inverse distribution function: Gumbel noise's distribution, from one random number a row.

    The number depends only on the request's seed and position, so batching does not change what is sampled.
    """
    temperature = temperatures[slots]
    greedy = temperature == 0
    if apply_temperature:
        logits = logits / temperature.masked_fill(greedy, 1)[:, None]
    keys = zip(seeds[slots].tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor(
        [random.Random(f"{seed}/{position}").random() for seed, position in keys], dtype=torch.float64
    )
    cumulative = logits.softmax(-1, dtype=torch.float32).cumsum(-1, dtype=torch.float64)
    sampled = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True).flatten()
    return torch.where(greedy, logits.argmax(-1), sampled) if greedy.any() else sampled

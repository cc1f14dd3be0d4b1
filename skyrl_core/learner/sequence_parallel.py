"""Ranks that share a row. Each holds a stretch of its tokens, and for attention all tokens of some of the heads."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class _Exchange(torch.autograd.Function):
    """Rank r's `[s]` becomes rank s's `[r]`, which is its own transpose."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        context.group, tensor = group, tensor.contiguous()
        dist.all_to_all_single(received := torch.empty_like(tensor), tensor, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None


def gather_tokens(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """`[1, heads, stretch, size]` to `[1, share of the heads, tokens, size]`. Too few key heads are repeated."""
    ranks, heads = group.size(), tensor.shape[1]
    shares = tensor[0].repeat_interleave(math.lcm(heads, ranks) // heads, dim=0).unflatten(0, (ranks, -1))
    return _Exchange.apply(shares, group).transpose(0, 1).flatten(1, 2)[None]


def gather_heads(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """`[1, tokens, share of the heads, size]` to `[1, stretch, heads, size]`."""
    return _Exchange.apply(tensor[0].unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)[None]

"""Attention over a packed row: a segment sees itself and its ancestors, and no mask spans the row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

PACKED_ATTENTION = "skyrl_packed"
_MOST_MASK_ELEMENTS = 2**22


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head_size]
    key: Tensor,  # [1, kv_heads, tokens, head_size], as is the value
    value: Tensor,
    attention_mask: None,
    *,
    packed_lengths: list[int],
    packed_ancestors: list[tuple[int, ...]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("The learner does not support soft caps or sinks in attention")
    # CUDA's memory-efficient kernel, which serves masks, needs as many key heads as query heads.
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    queries, keys, values = (tensor.split(packed_lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for index, ancestors in enumerate(packed_ancestors):
        path = (*ancestors, index)
        k, v = (torch.cat([parts[i] for i in path], dim=2) if ancestors else parts[index] for parts in (keys, values))
        outputs.append(_attend(queries[index], k, v, scaling, sliding_window).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """The queries are those of the last keys."""
    queries, keys = q.shape[2], k.shape[2]
    earlier, slides = keys - queries, bool(window and keys > window)
    if not earlier and not slides:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if not slides and earlier <= queries and queries * keys > _MOST_MASK_ELEMENTS:
        # Blank queries for the shared tokens make it plain causal attention: no mask, for at most a third more work.
        return _attend(pad(q, (0, 0, earlier, 0)), k, v, scale, None)[:, :, earlier:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(earlier)
    return scaled_dot_product_attention(q, k, v, visible.triu(earlier + 1 - (window or keys)), scale=scale)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)

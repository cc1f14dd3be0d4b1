"""Attention over a packed row: each sequence sees only itself, and no mask spans the row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED_ATTENTION = "skyrl_packed"


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head_size]
    key: Tensor,  # [1, kv_heads, tokens, head_size], as is the value
    value: Tensor,
    attention_mask: None,
    *,
    packed_lengths: list[int],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("The learner does not support soft caps or sinks in attention")
    # CUDA's memory-efficient kernel, which serves masks, needs as many key heads as query heads.
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    for q, k, v in zip(*(tensor.split(packed_lengths, dim=2) for tensor in (query, key, value)), strict=True):
        length, window = q.shape[2], None
        if sliding_window and length > sliding_window:
            window = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - sliding_window)
        output = scaled_dot_product_attention(q, k, v, window, is_causal=window is None, scale=scaling)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)

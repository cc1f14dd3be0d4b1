"""Attention over a packed row: a segment sees itself and its ancestors, and no mask is ever held."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from skyrl_core.learner.sequence_parallel import gather_heads, gather_tokens

PACKED_ATTENTION = "skyrl_packed"
_WIDEST_FLASH_HEAD = 256
_MOST_MASKED_PAIRS = 2**22


class Segments:
    """A whole row's. It is no dataclass, which FSDP would copy for every layer."""

    def __init__(
        self, lengths: list[int], ancestors: list[tuple[int, ...]], device: torch.device, group: ProcessGroup | None
    ) -> None:
        """The ranks of `group` each hold a stretch of the row."""
        self.lengths, self._device, self.group = lengths, device, group
        self.paths = [(*earlier, index) for index, earlier in enumerate(ancestors)]

    @cached_property
    def as_sequences(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """The places of each segment's keys, one path after another, and then `varlen_attn`'s bounds and maxima."""
        places = torch.arange(sum(self.lengths)).split(self.lengths)
        keys = [sum(self.lengths[index] for index in path) for path in self.paths]
        query_bounds, key_bounds = (
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=self._device)
            for sizes in (self.lengths, keys)
        )
        key_places = torch.cat([places[index] for path in self.paths for index in path]).to(self._device)
        return key_places, query_bounds, key_bounds, max(self.lengths), max(keys)


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head_size]
    key: Tensor,  # [1, kv_heads, tokens, head_size], as is the value
    value: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("The learner does not support soft caps or sinks in attention")
    if segments.group:
        query, key, value = (gather_tokens(tensor, segments.group) for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    has_flash = query.is_cuda and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    output = (attend_at_once if has_flash else attend_by_segment)(query, key, value, segments, scaling, sliding_window)
    return gather_heads(output, segments.group) if segments.group else output, None


def attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """`[1, tokens, heads, head_size]`, from CUDA's flash kernel, which aligns the last query with the last key."""
    key_places, *bounds = segments.as_sequences
    q = query[0].transpose(0, 1).contiguous()
    k, v = (tensor[0].transpose(0, 1).index_select(0, key_places) for tensor in (key, value))
    attend: Any = varlen_attn
    return attend(q, k, v, *bounds, scale=scale, window_size=(window - 1 if window else -1, 0))[None]


def attend_by_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    queries, keys, values = (tensor.split(segments.lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for q, path in zip(queries, segments.paths, strict=True):
        k, v = (torch.cat([parts[i] for i in path], dim=2) if path[1:] else parts[path[0]] for parts in (keys, values))
        outputs.append(_attend(q, k, v, scale, window).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """The queries are those of the last keys."""
    queries, keys = q.shape[2], k.shape[2]
    earlier, slides = keys - queries, bool(window and keys > window)
    if not earlier and not slides:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if not slides and earlier <= queries and queries * keys > _MOST_MASKED_PAIRS:
        # Blank queries for the shared tokens make it plain causal attention, whose kernel skips the hidden half.
        return _attend(pad(q, (0, 0, earlier, 0)), k, v, scale, None)[:, :, earlier:]
    # With the queries reversed, each row of the mask is the one before, shifted. So it is a view of one vector.
    bias = q.new_full((queries + keys,), -torch.inf)
    bias[max(keys - (window or keys), 0) : keys] = 0
    mask = bias.as_strided((queries, keys), (1, 1))
    return scaled_dot_product_attention(q.flip(2), k, v, mask, scale=scale).flip(2)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)

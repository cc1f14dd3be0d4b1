"""Paged attention in torch. A cache is `[blocks, kv_heads, block_size, head_size]`."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class Cohort:
    """Requests with equally many queries and similar lengths, which one padded call serves."""

    requests: Tensor  # [R]
    tokens: Tensor  # [R, Q], positions in the batch
    distance: Tensor  # [R, 1, Q, K], how far each key lies behind each query
    _plans: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def plan(self, block_table: Tensor, cache: Tensor, heads: int, window: int) -> tuple[Tensor, Tensor]:
        """The pages to read, by request and key head, and the mask. Every layer with this window has the same."""
        if window not in self._plans:
            _, key_heads, block_size, _ = cache.shape
            blocks = block_table[self.requests, : -(-self.distance.shape[-1] // block_size)]
            pages = blocks[:, None] * key_heads + torch.arange(key_heads)[:, None]
            hidden = (self.distance < 0) | (self.distance >= window) if window > 0 else self.distance < 0
            mask = cache.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._plans[window] = pages, mask.repeat(1, 1, heads // key_heads, 1) if mask.shape[2] == 1 else mask
        return self._plans[window]


def cpu_attn_get_scheduler_metadata(
    *, num_reqs: int, seq_lens: Tensor, query_start_loc: Tensor, **_: Any
) -> list[Cohort]:
    """Plan once for all layers."""
    members = defaultdict(list)
    query_lens = query_start_loc[: num_reqs + 1].diff().tolist()
    for request, (queries, keys) in enumerate(zip(query_lens, seq_lens[:num_reqs].tolist(), strict=True)):
        if queries:
            members[queries, (keys // 128).bit_length()].append(request)
    cohorts = []
    for (queries, _size), indices in members.items():
        requests, offsets = torch.tensor(indices), torch.arange(queries, dtype=torch.int32)
        lengths = seq_lens[requests]
        positions = lengths[:, None] - queries + offsets
        distance = positions[:, None, :, None] - torch.arange(int(lengths.max()), dtype=torch.int32)
        cohorts.append(Cohort(requests, (query_start_loc[requests, None] + offsets).long(), distance))
    return cohorts


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, cache_slots: Tensor, isa: str, **_: Any
) -> None:
    tokens = (cache_slots >= 0).nonzero().flatten()
    block, offset = cache_slots[tokens] // key_cache.shape[2], cache_slots[tokens] % key_cache.shape[2]
    key_cache[block, :, offset] = key[tokens]
    value_cache[block, :, offset] = value[tokens]


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,  # [tokens, heads, head_size], as is the output
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    block_table: Tensor,
    scheduler_metadata: list[Cohort],
    alibi_slopes: Tensor | None,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    if not causal or softcap or alibi_slopes is not None or s_aux is not None:
        raise NotImplementedError("The CPU engine has only causal attention, without ALiBi, soft caps or sinks")
    for cohort in scheduler_metadata:
        pages, mask = cohort.plan(block_table, key_cache, query.shape[1], sliding_window)
        # `index_select` copies whole pages, where indexing would copy one number at a time.
        read = (cache.flatten(0, 1).index_select(0, pages.flatten()) for cache in (key_cache, value_cache))
        keys, values = (each.view(*pages.shape[:2], -1, each.shape[-1])[:, :, : mask.shape[-1]] for each in read)
        tokens = cohort.tokens.flatten()
        queries = query.index_select(0, tokens)
        if cohort.tokens.shape[1] == 1:  # the heads that share keys go as one head's queries, which reads those once
            grouped = queries.unflatten(1, (keys.shape[1], -1))
            attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        else:
            by_head = queries.unflatten(0, cohort.tokens.shape).transpose(1, 2)
            attended = scaled_dot_product_attention(by_head, keys, values, mask, scale=scale, enable_gqa=True)
            attended = attended.transpose(1, 2)
        output.index_copy_(0, tokens, attended.reshape(queries.shape))

"""Paged attention in torch. A cache is `[blocks, kv_heads, block_size, head_size]`."""

from collections import defaultdict
from dataclasses import dataclass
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
        length = cohort.distance.shape[-1]
        blocks = block_table[cohort.requests, : -(-length // key_cache.shape[2])]
        # `index_select` copies whole blocks, where indexing would copy one number at a time.
        pages = (
            cache.index_select(0, blocks.flatten()).unflatten(0, blocks.shape) for cache in (key_cache, value_cache)
        )
        keys, values = (tensor.transpose(1, 2).flatten(2, 3)[:, :, :length] for tensor in pages)
        visible = cohort.distance >= 0
        if sliding_window > 0:
            visible &= cohort.distance < sliding_window
        queries = query[cohort.tokens].transpose(1, 2)
        attended = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[cohort.tokens] = attended.transpose(1, 2)

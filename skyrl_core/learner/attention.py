"""Attention over a packed row: a segment sees itself and its ancestors, and no mask is ever held."""

from functools import cached_property, partial
from inspect import signature
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from skyrl_core.learner.checkpointing import keeping_attention
from skyrl_core.learner.sequence_parallel import gather_heads, gather_tokens, own_heads
from skyrl_core.learner.sinks import attention_with_sinks, kernel_with_sinks
from skyrl_core.learner.transfer import to_device

PACKED_ATTENTION = "skyrl_packed"
"""The `attn_implementation` under which transformers finds this attention."""
_MAX_FLASH_HEAD_SIZE = 256
_MAX_MASKED_PAIRS = 2**22
_MAX_KEY_COPIES = 8
# The learner also runs on torch versions before the pinned one, from 2.11 on, and not all of them have this argument.
_GQA_OPTION = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class _VarlenCall(NamedTuple):
    """One call of `varlen_attn`, in which each of some neighbouring segments is a sequence."""

    num_queries: int
    key_places: Tensor  # [keys], each segment's ancestors and itself, as positions in the row
    query_bounds: Tensor  # [segments + 1], cumulative lengths
    key_bounds: Tensor  # [segments + 1]
    max_queries: int
    max_keys: int


class Segments:
    """The prefix tree of a whole row, also where the ranks of `sp_group` each hold only a shard of its tokens.

    It is no dataclass, which FSDP would copy for every layer.
    """

    def __init__(
        self, lengths: list[int], ancestors: list[tuple[int, ...]], device: torch.device, sp_group: ProcessGroup | None
    ) -> None:
        self.lengths = lengths
        self.paths = [(*earlier, index) for index, earlier in enumerate(ancestors)]
        """For each segment, the segments that it attends to, ending with itself."""
        self.sp_group = sp_group
        self._device = torch.device(device)
        self._lead_ins: dict[int, tuple[Tensor, Tensor]] = {}

    @cached_property
    def levels(self) -> list[list[int]]:
        """The segments in runs of neighbours, such that each segment's parent is in an earlier run."""
        levels: list[list[int]] = []
        for index, path in enumerate(self.paths):
            if not levels or (len(path) > 1 and path[-2] >= levels[-1][0]):
                levels.append([])
            levels[-1].append(index)
        return levels

    def with_lead_ins(self, count: int) -> tuple[Tensor, Tensor]:
        """Spreads the row out for a convolution, so that each segment follows the `count` tokens before it on its path.

        It returns the row's position for each of the longer row's, with the row's length where there is no token. It
        also returns, for each token, where the `count + 1` positions begin that end with it.
        """
        if count not in self._lead_ins:
            total = sum(self.lengths)
            spread: list[Tensor] = []
            for places, path in zip(torch.arange(total).split(self.lengths), self.paths, strict=True):
                before = spread[path[-2]] if len(path) > 1 else torch.full((count,), total)
                spread.append(torch.cat([before[len(before) - count :], places]))
            shifts = count * torch.repeat_interleave(torch.tensor(self.lengths), output_size=total)
            inputs, outputs = to_device(self._device, torch.cat(spread), torch.arange(total) + shifts)
            self._lead_ins[count] = inputs, outputs
        return self._lead_ins[count]

    @cached_property
    def calls(self) -> list[_VarlenCall]:
        """The flash kernel's calls, each with a bounded number of keys.

        A segment gets a copy of its ancestors' keys. In one call, a deep tree would take many times the row's memory.
        """
        places = torch.arange(sum(self.lengths)).split(self.lengths)
        query_lengths: list[list[int]] = []
        key_places: list[list[Tensor]] = []
        room = 0
        for length, path in zip(self.lengths, self.paths, strict=True):
            keys = torch.cat([places[index] for index in path])
            if len(keys) > room:
                query_lengths.append([])
                key_places.append([])
                room = _MAX_KEY_COPIES * sum(self.lengths)
            query_lengths[-1].append(length)
            key_places[-1].append(keys)
            room -= len(keys)
        return list(map(self._call, query_lengths, key_places))

    def _call(self, query_lengths: list[int], key_places: list[Tensor]) -> _VarlenCall:
        key_lengths = [len(keys) for keys in key_places]
        tables = torch.cat(key_places), _bounds(query_lengths), _bounds(key_lengths)
        places, query_bounds, key_bounds = to_device(self._device, *tables)
        return _VarlenCall(
            num_queries=sum(query_lengths),
            key_places=places,
            query_bounds=query_bounds,
            key_bounds=key_bounds,
            max_queries=max(query_lengths),
            max_keys=max(key_lengths),
        )


def _bounds(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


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
    s_aux: Tensor | None = None,  # [heads], the sinks
    **options: Any,
) -> tuple[Tensor, None]:
    """Returns `[1, tokens, heads, head_size]` and no attention weights, as transformers' interface asks."""
    if options.get("softcap"):
        raise NotImplementedError("The learner does not support soft caps in attention")
    if segments.sp_group:
        query, key, value = (gather_tokens(tensor, segments.sp_group) for tensor in (query, key, value))
        s_aux = None if s_aux is None else own_heads(s_aux, segments.sp_group)
    uses_flash = has_flash_kernel(query, value) and not getattr(module, "avoids_flash", False)
    attend = flash_attention if uses_flash else attention_by_segment
    with keeping_attention():
        output = attend(query, key, value, segments, scaling or query.shape[-1] ** -0.5, sliding_window, s_aux)
    if segments.sp_group:
        output = gather_heads(output, segments.sp_group)
    return output, None


def has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    """Returns whether the tensors' device has a flash kernel for heads of their sizes."""
    if not query.is_cuda or torch.cuda.get_device_capability()[0] < 8:
        return False
    head_size = query.shape[-1]
    return value.shape[-1] <= head_size <= _MAX_FLASH_HEAD_SIZE and head_size % 8 == 0


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends with CUDA's flash kernel, from `[1, heads, tokens, head_size]` to `[1, tokens, heads, head_size]`.

    The kernel aligns a sequence's last query with its last key, so a segment sees all keys of its ancestors.
    """
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))  # [tokens, heads, head_size]
    value_size = v.shape[-1]
    if value_size < q.shape[-1]:  # as in latent attention, while the kernel knows only one head size
        v = pad(v, (0, q.shape[-1] - value_size))
    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **_GQA_OPTION}

    def kernel(q: Tensor, k: Tensor, v: Tensor, call: _VarlenCall, **more: Any) -> Any:
        bounds = (call.query_bounds, call.key_bounds, call.max_queries, call.max_keys)
        return cast(Any, varlen_attn)(q, k, v, *bounds, **options, **more)

    def attend(q: Tensor, k: Tensor, v: Tensor, call: _VarlenCall) -> Tensor:
        if len(call.key_places) > len(q) or len(q) < len(k):  # otherwise the keys are the row's own, in order
            k = k.index_select(0, call.key_places)
            v = v.index_select(0, call.key_places)
        if sinks is None:
            return kernel(q, k, v, call)
        return kernel_with_sinks(partial(kernel, call=call, return_aux=AuxRequest(lse=True)), q, k, v, sinks, scale)

    calls = segments.calls
    if len(calls) == 1:
        output = attend(q, k, v, calls[0])
    else:
        parts = zip(q.split([call.num_queries for call in calls]), calls, strict=True)
        output = torch.cat([checkpoint(attend, part, k, v, call, use_reentrant=False) for part, call in parts])
    return output[None, :, :, :value_size]


def attention_by_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes what `flash_attention` does on any device, with one call of torch's attention for each segment."""
    # CUDA's memory-efficient kernel, which serves masks, needs as many key heads as query heads.
    repeats = query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key, value))
    queries, keys, values = (tensor.split(segments.lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for q, path in zip(queries, segments.paths, strict=True):
        k = _along_path(keys, path)
        v = _along_path(values, path)
        if sinks is None:
            output = _causal_attention(q, k, v, scale, window)
        else:
            output = attention_with_sinks(q, k, v, sinks, scale, window)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _along_path(by_segment: tuple[Tensor, ...], path: tuple[int, ...]) -> Tensor:
    if len(path) == 1:
        return by_segment[path[0]]
    return torch.cat([by_segment[index] for index in path], dim=2)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attends with queries that belong to the last keys. Each tensor is `[1, heads, queries or keys, head_size]`."""
    num_queries = q.shape[2]
    num_keys = k.shape[2]
    if v.shape[-1] < q.shape[-1]:  # with two head sizes, the CPU's kernel would hold all the scores
        return _causal_attention(q, k, pad(v, (0, q.shape[-1] - v.shape[-1])), scale, window)[..., : v.shape[-1]]
    prefix_length = num_keys - num_queries
    slides = bool(window and num_keys > window)
    if not prefix_length and not slides:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    if not slides and prefix_length <= num_queries and num_queries * num_keys > _MAX_MASKED_PAIRS:
        # Blank queries for the prefix make it plain causal attention, whose kernel skips the hidden half.
        return _causal_attention(pad(q, (0, 0, prefix_length, 0)), k, v, scale, None)[:, :, prefix_length:]
    # With the queries reversed, each row of the mask is the one before, shifted. So it is a view of one vector.
    bias = q.new_full((num_queries + num_keys,), -torch.inf)
    bias[max(num_keys - (window or num_keys), 0) : num_keys] = 0
    mask = bias.as_strided((num_queries, num_keys), (1, 1))
    return scaled_dot_product_attention(q.flip(2), k, v, mask, scale=scale).flip(2)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)

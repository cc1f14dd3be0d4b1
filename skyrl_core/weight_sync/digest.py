"""Short fingerprints of tensors, to compare them across processes."""

import hashlib
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from skyrl_core.weight_sync.placement import Placement, View

_MAX_ELEMENTS = 2**20
_SUMMED_AT_ONCE = 2**24
_INTEGERS = {2: torch.int16, 4: torch.int32}


def digest(tensor: Tensor) -> str:
    """Hashes the exact bytes of all elements of a small tensor, or of an even spread over a large one."""
    flat = tensor.detach().flatten()
    stride = (len(flat) // _MAX_ELEMENTS) | 1  # odd, so that it does not keep to a few columns
    spread = flat[::stride].clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(spread.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def placement_digest(placement: Placement, views: list[View], tensor_named: Callable[[str], Tensor]) -> str:
    """Returns the digest of a placement's sources or of its targets. The two are equal after a sync."""
    dtype = getattr(torch, placement["dtype"])
    parts = (_part(tensor_named(view["tensor"]), view).to(dtype) for view in views)
    if placement["is_ordered"]:
        return "".join(map(digest, parts))
    return _unordered_digest(parts, run=math.prod(placement["targets"][0]["shape"]))


def _part(tensor: Tensor, view: View) -> Tensor:
    return tensor.detach().as_strided(view["shape"], view["stride"], tensor.storage_offset() + view["offset"])


def _unordered_digest(parts: Iterable[Tensor], run: int) -> str:
    """Hashes two sums for each `run` elements: of their bit patterns, and of the squares, lest changes cancel."""
    hashed = hashlib.sha256()
    total = 0
    squares = 0
    elements = 0
    for part in parts:
        for chunk in part.flatten().split(_SUMMED_AT_ONCE):
            bits = chunk.view(_INTEGERS[chunk.element_size()]).long()
            total += int(bits.sum())
            squares += int(bits.square().sum())  # it may wrap around
        elements += part.numel()
        if elements % run == 0:
            hashed.update(f"{total:x}/{squares % 2**64:x};".encode())
    return hashed.hexdigest()[:16]

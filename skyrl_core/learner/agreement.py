"""How the start-up comparisons judge a fast computation against the plain one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# bfloat16 accounts for about a hundredth.
TOLERANCE = 0.05


def disagreement(fast: Callable[[], Sequence[Tensor]], plain: Sequence[Tensor], min_norm: float = 1e-20) -> str | None:
    """Says how a computation fails, or how far its worst tensor is from the plain one, if that is too far.

    An error counts relative to the plain tensor's norm, or to `min_norm` if that is larger.
    """
    try:
        pairs = [(ours.float(), theirs.float()) for ours, theirs in zip(fast(), plain, strict=True)]
        errors = [(ours - theirs).norm() / theirs.norm().clamp(min=min_norm) for ours, theirs in pairs]
        error = torch.stack(errors).max().item()
    except Exception as failure:  # kernels are compiled for this GPU only now, and their limits differ between GPUs
        return describe(failure)
    return None if error < TOLERANCE else f"its relative error is {error:.2g}"


def describe(failure: Exception) -> str:
    """Returns an error's name and the start of its message, which from a compiler can have pages."""
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:300]}"

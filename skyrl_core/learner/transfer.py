"""Copies host tensors to the device without waiting for it.

A copy from ordinary memory waits for every kernel before it, and the GPU then idles until the next ones are launched.
"""

from itertools import accumulate

import torch
from torch import Tensor

# Kernels read their inputs in vectors of up to this many bytes.
_ALIGNMENT = 16


def to_device(device: torch.device, *tensors: Tensor) -> list[Tensor]:
    """Returns the host tensors on the device. To a GPU they all travel in one copy, from pinned memory."""
    if device.type == "cpu":
        return list(tensors)
    starts = [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]

    def views(buffer: Tensor) -> list[Tensor]:
        return [
            buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]

    pinned = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=True)  # torch reuses it only after the copy
    for view, tensor in zip(views(pinned), tensors, strict=True):
        view.copy_(tensor)
    return views(pinned.to(device, non_blocking=True))

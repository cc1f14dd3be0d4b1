"""Copies of a model's matrices in oneDNN's own layout.

Otherwise oneDNN rearranges a matrix for every product, which for a decoding pass's few rows is a third of the work.
"""

import torch
from torch import Tensor

from skyrl_core.cpu_linear import linear, uses_onednn

MAX_BYTES = 2**30
"""The most memory that the copies take. A larger model's other matrices are multiplied as they are."""
_USUAL_ROWS = 32


class PackedWeights:
    """Multiplies by packed copies, each made at its first use. Call `forget` whenever a weight changes."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._copies: dict[Tensor, Tensor] = {}
        self._bytes = 0

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Computes `torch.nn.functional.linear`, without a gradient."""
        if not uses_onednn(inputs, weight):
            return linear(inputs, weight, bias)
        has_room = self._bytes + weight.nbytes <= self._max_bytes
        if has_room and weight not in self._copies:
            self._copies[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
            self._bytes += weight.nbytes
        return linear(inputs, self._copies.get(weight, weight), bias)

    def forget(self) -> None:
        """Drops every copy."""
        self._copies.clear()
        self._bytes = 0

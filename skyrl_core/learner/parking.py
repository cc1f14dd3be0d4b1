"""Moves a learner's weights and moments to the host while engines need the whole GPU, and back again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from skyrl_core.learner.optimizers import ModelOptimizer


class Parking:
    """The shards that one rank keeps on its device. Parked, they can be saved and exported, but no model can run."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[ModelOptimizer], device: str) -> None:
        """What `cpu_offload` has put on the host stays there."""
        self._device = device
        self._models = [model for model in dict.fromkeys(models) if self._is_on_device(next(model.parameters()))]
        self._optimizers = [each for each in optimizers if self._is_on_device(next(iter(each.weights.values())))]

    def park_moments(self) -> None:
        """Moves the optimisers' state to the host."""
        self._move_moments("cpu")

    def park(self) -> None:
        """Moves the optimisers' state and all models' weights to the host."""
        self._move_moments("cpu")
        self._move_weights("cpu")

    def unpark(self) -> None:
        """Brings back whatever is parked."""
        self._move_weights(self._device)
        self._move_moments(self._device)

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device

    def _move_weights(self, device: str) -> None:
        for model in self._models:
            # As `Module.to` does, through which FSDP learns of the new shards. Buffers are small, and others hold them.
            model._apply(lambda tensor: moved(tensor, device) if isinstance(tensor, DTensor) else tensor)

    @torch.no_grad()
    def _move_moments(self, device: str) -> None:
        for optimizer in self._optimizers:
            for state in optimizer.moments().values():
                for name, value in state.items():
                    if isinstance(value, DTensor):  # a count of steps must stay where its optimiser has put it
                        state[name] = moved(value, device)


def moved(shard: Tensor, device: str) -> Tensor:
    """Copies to pageable memory, since torch would round each pinned block up to a power of two and keep it."""
    return shard.to(device)

"""vLLM's NCCL weight transfer with gloo as its communicator.

It serves CPUs, and shared GPUs where CUDA IPC fails: NCCL refuses two ranks on one device.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory, WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo
from vllm.distributed.weight_transfer.nccl_engine import (
    NCCLTrainerInitInfo,
    NCCLTrainerWeightTransferEngine,
    NCCLWeightTransferEngine,
    NCCLWeightTransferUpdateInfo,
)

from skyrl_core.weight_sync import joining

# A backstop. The driver's own deadline on a sync is the one that a user sets.
_TIMEOUT = timedelta(hours=1)
_POLL = timedelta(seconds=0.2)
# Each call of a model's `load_weights` walks all its modules, so it gets this much at once.
_LOAD_BYTES = 2**26
# gloo cannot cancel a broadcast, and freeing its group would wait for it.
_abandoned: list[object] = []


class GlooCommunicator:
    """The part of `PyNcclCommunicator` that weight transfer uses."""

    def __init__(self, host: str, port: int, rank: int, world_size: int) -> None:
        self.rank = rank
        self._rendezvous = StatelessProcessGroup.create(host, port, rank, world_size, store_timeout=joining.JOIN_SEC)
        self._group: Any = ProcessGroupGloo(PrefixStore("weights", self._rendezvous.store), rank, world_size, _TIMEOUT)

    def broadcast(self, tensor: torch.Tensor, src: int, stream: object = None) -> None:
        """Copies rank `src`'s tensor into every other rank's, by way of host memory. `destroy` can end the wait."""
        is_only_filled = self.rank != src and not tensor.is_cpu
        staged = torch.empty_like(tensor, device="cpu") if is_only_filled else tensor.cpu()
        group = self._group
        if group is None:
            raise RuntimeError("the gloo transfer was aborted")
        work = group.broadcast(staged.view(-1).view(torch.uint8), src)
        while not work.is_completed():
            if self._group is None:
                _abandoned.append((group, work))
                raise RuntimeError("the gloo transfer was aborted")
            with suppress(RuntimeError):
                work.wait(_POLL)
        work.wait()
        if is_only_filled:
            tensor.copy_(staged)

    def destroy(self) -> None:
        """Gives up the group. Called from another thread, it ends a broadcast, as NCCL's does."""
        self._group = None


def _join_group(host: str, port: int, rank: int, world_size: int) -> GlooCommunicator:
    """Keeps the deadline also once the store is reached, where gloo would wait for as long as for a broadcast."""
    return joining.join_in_time(partial(GlooCommunicator, host, port, rank, world_size))


@dataclass
class GlooInitInfo(NCCLTrainerInitInfo):
    """The settings that make vLLM's factory choose `GlooSender`."""

    backend: ClassVar[str] = "gloo"
    packed: bool = field(default=False)  # packing needs CUDA streams


class GlooSender(NCCLTrainerWeightTransferEngine):
    """The learner's end of the transfer, which broadcasts one tensor at a time."""

    init_info_cls = GlooInitInfo

    def _open_trainer_endpoint(self, init_info: GlooInitInfo) -> None:
        self.model_update_group = _join_group(
            init_info.master_address, init_info.master_port, self._group_rank, init_info.world_size
        )

    def _broadcast(self, meta: list[ParamMeta], src: int) -> None:
        # The base class asks for a CUDA stream here.
        for _, tensor in self._checked_iter(self.source, meta):
            self.model_update_group.broadcast(tensor.contiguous(), src)


class GlooReceiver(NCCLWeightTransferEngine):
    """An engine's end of the transfer, in the process that holds the model."""

    def init_transfer_engine(self, init_info: NCCLWeightTransferInitInfo) -> None:
        """Leaves any earlier group, and joins the new one."""
        self.shutdown()
        self.rank_offset = init_info.rank_offset
        rank = init_info.rank_offset + self.parallel_config.rank
        self.model_update_group = _join_group(
            init_info.master_address, init_info.master_port, rank, init_info.world_size
        )

    def receive_weights(self, update_info: NCCLWeightTransferUpdateInfo) -> None:
        """Receives the listed tensors, and loads them a few at a time. Without a list, it takes the last one."""
        if update_info.names:
            self._listed = update_info
        listed = self._listed
        received: list[tuple[str, torch.Tensor]] = []
        size = 0
        for name, dtype, shape in zip(listed.names, listed.dtype_names, listed.shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            self.model_update_group.broadcast(tensor, update_info.src)
            received.append((name, tensor))
            size += tensor.nbytes
            if name == listed.names[-1] or size >= _LOAD_BYTES:
                self.model.load_weights(received)
                received = []
                size = 0


WeightTransferTrainerFactory.register_engine("gloo", GlooSender)
WeightTransferEngineFactory.register_engine("gloo", GlooReceiver)

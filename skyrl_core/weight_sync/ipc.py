"""Weight transfer on shared GPUs, by CUDA IPC: each rank fills a buffer that the engine process on its GPU reads.

The packing and the receiver are vLLM's. Its sender is not used: that keeps the ranks in barriers, which a failed engine
would leave out of step, and shares buffers on GPUs without an engine, which torch could then never free.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine, IPCWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.packed_tensor import packed_ipc_producer

from skyrl_core.weight_sync.transports import BACKEND_NAMES
from skyrl_core.weight_sync.weights import RoundedWeights

BUFFER_BYTES = 2**28


def shared_chunks(weights: RoundedWeights) -> Iterator[dict[str, Any]]:
    """Fills the buffer again and again, and yields what it holds each time, in a form that needs no pickle."""
    device = torch.accelerator.current_device_index()
    gpu = str(torch.cuda.get_device_properties(device).uuid)
    chunks = packed_ipc_producer(weights.iter_full(), gpu, device, lambda pair: pair[1], BUFFER_BYTES)
    # Sharing an expandable segment needs a system call that containers forbid. The first chunk allocates the buffer.
    with non_expandable_allocations():
        chunk = next(chunks)
    while chunk:
        yield {
            "names": chunk.names,
            "dtype_names": chunk.dtype_names,
            "shapes": chunk.shapes,
            "ipc_handles": {gpu: _plain(handle) for gpu, handle in (chunk.ipc_handle or {}).items()},
            "chunk_capacity": chunk.chunk_capacity,
            "last": chunk.last,
        }
        chunk = next(chunks, None)


def _plain(handle: tuple[Any, ...]) -> list[Any]:
    """Takes the classes out of the arguments of `rebuild_cuda_tensor`. They are the same for every buffer."""
    _, (size,), _, offset, _, _, *rest = handle
    return [size, offset, *rest]


def _arguments(plain: list[Any]) -> tuple[Any, ...]:
    size, offset, *rest = plain
    return (torch.Tensor, (size,), (1,), offset, torch.storage.TypedStorage, torch.uint8, *rest)


class IpcReceiver(IPCWeightTransferEngine):
    """An engine's end of the transfer, in the process that holds the model."""

    model_update_group = None
    """There is no communicator for an abort to destroy, since no call waits for the learner."""

    def parse_update_info(self, update_dict: dict[str, Any]) -> IPCWeightTransferUpdateInfo:
        """Reads what `shared_chunks` has yielded."""
        chunk = super().parse_update_info(update_dict)
        return replace(chunk, ipc_handles={gpu: _arguments(plain) for gpu, plain in chunk.ipc_handles.items()})

    def finish_weight_update(self) -> None:
        """Also frees the tensors that were copied out of the buffer, as vLLM does after NCCL."""
        super().finish_weight_update()
        torch.accelerator.empty_cache()


WeightTransferEngineFactory.register_engine(BACKEND_NAMES["ipc"], IpcReceiver)

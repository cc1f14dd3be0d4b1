"""What NCCL, CUDA IPC and sleeping do, on a CPU and below vLLM's and our own transfer code, which runs unchanged.

Importing this installs the twins, so only a job's actors do. Memory that a GPU would give up is filled with NaN.
A file in `TWINS_FOLDER` asks for a fault, and `events` there records what has happened.
"""

import inspect
import os
import sys
import uuid
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist
from torch.multiprocessing import reductions
from vllm.distributed.weight_transfer import ipc_engine, nccl_common, packed_tensor
from vllm.v1.worker.cpu_worker import CPUWorker

from skyrl_core.inference import extension
from skyrl_core.weight_sync import gloo, ipc, nccl, sender

FOLDER = Path(os.environ["TWINS_FOLDER"])
BUFFER_BYTES = 40_000  # less than the tiny model's embedding


def note(event):
    with (FOLDER / "events").open("a") as file:
        file.write(f"{event}\n")


class WorkerExtension(extension.WorkerExtension):
    """Its path makes vLLM's processes import this module."""


class TorchWithGpus:
    """torch, where streams and events do nothing, and process N of the ranks or of the engine has GPU N."""

    cuda = SimpleNamespace(
        Stream=lambda device: Mock(),
        stream=nullcontext,
        current_stream=lambda device=None: Mock(),
        get_device_properties=lambda index: SimpleNamespace(uuid=f"GPU-{dist.get_rank()}"),
    )
    accelerator = SimpleNamespace(
        current_device_index=lambda: 0,
        set_device_index=lambda index: None,
        current_stream=Mock,
        empty_cache=lambda: note("empty cache"),
    )
    Event = Mock

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


class NcclTwin(gloo.GlooCommunicator):
    """As with NCCL, an aborted broadcast returns as if it had worked."""

    device = torch.device("cpu")
    disabled = False

    def __init__(self, rendezvous, device):
        self.rank = rendezvous.rank
        self._rendezvous = rendezvous
        self._group = dist.ProcessGroupGloo(rendezvous.store, self.rank, rendezvous.world_size)
        self._broadcasts = 0
        note(f"join {self.rank}")

    def broadcast(self, tensor, src, stream=None):
        self._broadcasts += 1
        if self.rank == 0:
            note("bucket")
        if self.rank == 0 and self._broadcasts % 3 == 0 and (FOLDER / "break nccl").exists():
            (FOLDER / "break nccl").unlink()
            raise RuntimeError("NCCL error: remote process exited")  # while the engine waits for this bucket
        with suppress(RuntimeError):
            super().broadcast(tensor, src)


def share(buffer):
    """Moves the buffer into a file, and returns arguments of the kinds that `reduce_tensor` gives for CUDA."""
    path = str(FOLDER / f"buffer-{uuid.uuid4().hex}")
    buffer.set_(torch.from_file(path, shared=True, size=len(buffer), dtype=buffer.dtype).copy_(buffer))
    view = (torch.Tensor, buffer.size(), buffer.stride(), 0, torch.storage.TypedStorage, buffer.dtype)
    return None, (*view, 0, path.encode(), buffer.nbytes, 0, False, b"/counter", 0, b"\xff\x00", True)


def open_shared(*arguments):
    given = SimpleNamespace(**inspect.signature(reductions.rebuild_cuda_tensor).bind(*arguments).arguments)
    assert (given.tensor_cls, given.storage_cls) == (torch.Tensor, torch.storage.TypedStorage)
    assert (given.event_handle, given.event_sync_required) == (b"\xff\x00", True)
    path = given.storage_handle.decode()
    whole = torch.from_file(path, shared=True, size=given.storage_size_bytes, dtype=given.dtype)
    os.unlink(path)  # so each handle must be opened exactly once, as torch counts on
    buffer = whole.as_strided(given.tensor_size, given.tensor_stride, given.tensor_offset)
    note("open buffer")
    if (FOLDER / "refuse ipc").exists() and dist.get_rank() == 0:
        raise RuntimeError("CUDA error: invalid resource handle")
    return buffer.clone() if (FOLDER / "stale ipc").exists() else buffer


def sleep(worker, level):
    note(f"sleep {level}")
    if level == 2:
        sys.modules["skyrl_core.inference.cpu.worker"]._packed.forget()  # or its copies would outlive the sleep
        for weight in worker.model_runner.get_model().parameters():
            weight.data.fill_(torch.nan)


for module in (packed_tensor, nccl_common, ipc_engine, nccl, ipc):
    module.torch = TorchWithGpus()
torch.Tensor.record_stream = lambda *_: None
nccl.PyNcclCommunicator = NcclTwin
packed_tensor.reduce_tensor = share
packed_tensor.rebuild_cuda_tensor = open_shared
ipc.BUFFER_BYTES = BUFFER_BYTES
sender._INIT_INFO["nccl"] = partial(sender._INIT_INFO["nccl"], packed_buffer_size_bytes=BUFFER_BYTES)
CPUWorker.sleep = sleep
CPUWorker.wake_up = lambda worker, tags: note(f"wake {' '.join(tags)}")

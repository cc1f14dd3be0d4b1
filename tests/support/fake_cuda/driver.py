"""Stands in for CUDA's driver: the GPU's description, its streams and its random state."""

import ctypes
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch._subclasses import fake_tensor

# The entries of `at::CUDAHooksInterface`'s table of virtual methods, counted from the two that precede the methods.
_TABLE_HEADER = 2
_TABLE_LENGTH = 80
_HAS_PRIMARY_CONTEXT = _TABLE_HEADER + 4


class Gpu(NamedTuple):
    """What the driver says of a GPU."""

    name: str
    capability: tuple[int, int]
    memory: int


H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 80 * 2**30)
A100 = Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 80 * 2**30)
T4 = Gpu("Tesla T4", (7, 5), 15 * 2**30)


def stand_in_for_driver(device):
    """Makes `torch.cuda` describe the fake device, and report to its ledger whenever the host waits."""

    class Event:
        def __init__(self, *arguments, **options):
            pass

        def record(self, stream=None):
            pass

        def wait(self, stream=None):
            pass

        def query(self):
            return True

        def synchronize(self):
            device.ledger.wait("sync", "synchronize")

    class Stream(Event):
        def wait_stream(self, stream):
            pass

        def wait_event(self, event):
            pass

        def record_event(self, event=None):
            return event or Event()

    def properties(index=None):
        major, minor = device.gpu.capability
        return SimpleNamespace(
            name=device.gpu.name, major=major, minor=minor, total_memory=device.gpu.memory, multi_processor_count=132
        )

    def nothing(*arguments, **options):
        pass

    default_stream = Stream()
    answers = {
        "_lazy_init": nothing,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": nothing,
        "get_device_properties": properties,
        "get_device_name": lambda index=None: device.gpu.name,
        "get_device_capability": lambda device_index=None: device.gpu.capability,
        "is_bf16_supported": lambda **options: device.gpu.capability >= (8, 0),
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda index=None: default_stream,
        "stream": lambda stream: nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda index=None: default_stream.synchronize(),
        "get_rng_state": lambda index=None: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": nothing,
        "empty_cache": nothing,
        "set_per_process_memory_fraction": nothing,
        "memory_allocated": lambda index=None: device.ledger.allocated,
        "memory_reserved": lambda index=None: device.ledger.allocated,
        "max_memory_allocated": lambda index=None: device.ledger.peak_since_reset,
        "max_memory_reserved": lambda index=None: device.ledger.peak_since_reset,
        "reset_peak_memory_stats": lambda index=None: device.ledger.reset_peak(),
        "mem_get_info": lambda index=None: (device.gpu.memory - device.ledger.allocated, device.gpu.memory),
    }
    for name, answer in answers.items():
        assert hasattr(torch.cuda, name), name
        # torch's compiler needs each function to be an object of its own.
        setattr(torch.cuda, name, partial(nothing) if answer is nothing else answer)
    torch.Tensor.record_stream = nothing
    fake_tensor.init_gpu_context = nothing
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then copies to the device in an operation of its own
    torch.autograd.set_multithreading_enabled(False)
    _claim_a_context()


def _claim_a_context():
    """Answers the one question that autograd's engine puts to the driver, which no Python function can intercept.

    It gives torch's object of CUDA hooks a copy of its table of virtual methods, with `hasPrimaryContext` replaced.
    """
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    get_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    header_bytes = _TABLE_HEADER * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * _TABLE_LENGTH)()
    ctypes.memmove(table, hooks.contents.value - header_bytes, ctypes.sizeof(table))
    has_context = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, index: True)
    table[_HAS_PRIMARY_CONTEXT] = ctypes.cast(has_context, ctypes.c_void_p).value
    hooks.contents.value = ctypes.addressof(table) + header_bytes
    # torch still uses the table while Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((table, has_context)))

"""The accounts of a fake GPU: its memory, each time that the host waits for it, and its collectives."""

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

_BLOCK_BYTES = 512  # torch's allocator rounds up to this
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")


class Wait(NamedTuple):
    """A place at which the host waits for the GPU."""

    kind: str
    """`sync` where it needs a result, and `copy` where it copies from or to its own memory."""
    operation: str
    site: str
    in_pass: bool
    """It lies between the start of a training pass's forward and the end of its backward."""


class Collective(NamedTuple):
    """A call of a process group. `size` is the bytes of its largest tensor."""

    operation: str
    ranks: int
    dtype: str
    size: int
    in_pass: bool


@dataclass
class Phase:
    """What happened during one part of a run. Memory is in bytes of tensors, without workspaces or fragmentation."""

    peak: int = 0
    peak_site: str = ""
    allocated_after: int = 0
    waits: Counter[Wait] = field(default_factory=Counter)
    collectives: list[Collective] = field(default_factory=list)
    kernels: Counter[str] = field(default_factory=Counter)

    @property
    def waits_in_passes(self):
        """The waits between a forward pass and the end of its backward pass."""
        return Counter({wait: count for wait, count in self.waits.items() if wait.in_pass})


class Ledger:
    """Enters everything into the current `phase`."""

    def __init__(self):
        self.allocated = 0
        self.peak_since_reset = 0
        self.in_pass = False
        self.phase = Phase()
        self._sizes = {}

    def begin_phase(self):
        """Starts a new phase, and returns it."""
        self.in_pass = False
        self.phase = Phase(peak=self.allocated, allocated_after=self.allocated)
        return self.phase

    def reset_peak(self):
        self.peak_since_reset = self.allocated

    def wait(self, kind, operation):
        self.phase.waits[Wait(kind, operation, call_site(), self.in_pass)] += 1

    def hold(self, storage):
        """Counts a storage's memory until it is freed."""
        key = storage._cdata
        if key not in self._sizes:
            self._sizes[key] = 0
            weakref.finalize(storage, self._free, key).atexit = False
            self.resized(storage)

    def resized(self, storage):
        key = storage._cdata
        if key not in self._sizes:
            return
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self.allocated += size - self._sizes[key]
        self._sizes[key] = size
        self.peak_since_reset = max(self.peak_since_reset, self.allocated)
        if self.allocated > self.phase.peak:
            self.phase.peak = self.allocated
            self.phase.peak_site = call_site()

    def _free(self, key):
        self.allocated -= self._sizes.pop(key)


def call_site():
    """Names the innermost line outside torch, such as `learner/packing.py:12 in pack`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    file = "/".join(frame.f_code.co_filename.split("/")[-2:])
    return f"{file}:{frame.f_lineno} in {frame.f_code.co_name}"

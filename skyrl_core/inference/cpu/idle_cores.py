"""Lets an engine that shares a node with the learner use the other half of the cores, while nothing else does."""

import os
import time
from typing import NamedTuple

import psutil
from torch import get_num_threads, set_num_threads  # by name, since vLLM later puts a stub in the setter's place

# The kernel counts processor time in ticks of 10 ms, so a shorter look would be mostly noise.
_LOOK_SEC = 0.2
# The driver and Ray are never quite at rest.
_BACKGROUND_CORES = 0.35


class _Reading(NamedTuple):
    time: float
    others_cpu_sec: float


class IdleCores:
    """Switches torch between the process's own number of threads and `most`, by what other processes have just used."""

    def __init__(self, most: int) -> None:
        self._own = get_num_threads()
        self._most = most
        self._last = _read()

    def adjust(self) -> None:
        """Sets the number of threads anew, if that is due. It is cheap enough to call before every product."""
        if self._most <= self._own or time.monotonic() - self._last.time < _LOOK_SEC:
            return
        now = _read()
        busy_cores = (now.others_cpu_sec - self._last.others_cpu_sec) / (now.time - self._last.time)
        self._last = now
        has_room = busy_cores + self._most <= (os.cpu_count() or 1) + _BACKGROUND_CORES
        threads = self._most if has_room else self._own
        if threads != get_num_threads():
            set_num_threads(threads)


def _read() -> _Reading:
    machine = psutil.cpu_times()
    return _Reading(time.monotonic(), machine.user + machine.nice + machine.system - time.process_time())

"""An engine's use of the cores that others leave idle."""

from types import SimpleNamespace

import pytest

from skyrl_core.inference.cpu import idle_cores


class Machine:
    """Four cores and their clocks, on which the engine has two threads of its own."""

    def __init__(self, patch):
        self.threads = 2
        self._now = self._own_sec = self._all_sec = 0.0
        clocks = SimpleNamespace(monotonic=lambda: self._now, process_time=lambda: self._own_sec)
        patch.setattr(idle_cores, "time", clocks)
        patch.setattr(idle_cores, "os", SimpleNamespace(cpu_count=lambda: 4))
        patch.setattr(idle_cores, "psutil", SimpleNamespace(cpu_times=self._cpu_times))
        patch.setattr(idle_cores, "get_num_threads", lambda: self.threads)
        patch.setattr(idle_cores, "set_num_threads", lambda threads: setattr(self, "threads", threads))

    def _cpu_times(self):
        return SimpleNamespace(user=self._all_sec / 2, nice=0.0, system=self._all_sec / 2)

    def work(self, cores, seconds, others):
        """Lets the engine's threads and other processes work for a while, and returns the threads that follow."""
        self._now += seconds
        self._own_sec += seconds * self.threads
        self._all_sec += seconds * (self.threads + others)
        cores.adjust()
        return self.threads


def test_it_takes_idle_cores_and_gives_them_back(monkeypatch):
    machine = Machine(monkeypatch)
    cores = idle_cores.IdleCores(most=4)
    assert [machine.work(cores, 1, others) for others in (2, 0.2, 0, 1, 0.5, 0)] == [2, 4, 4, 2, 2, 4]


def test_it_does_not_judge_by_a_glance(monkeypatch):
    machine = Machine(monkeypatch)
    cores = idle_cores.IdleCores(most=4)
    assert [machine.work(cores, 0.08, others=0) for _ in range(3)] == [2, 2, 4]


@pytest.mark.parametrize("most", [0, 2])
def test_an_engine_without_spare_cores_keeps_its_threads(monkeypatch, most):
    machine = Machine(monkeypatch)
    assert machine.work(idle_cores.IdleCores(most), 1, others=0) == 2

"""Runs the parts of a benchmark in a worker process, within a time limit, and goes on after one has failed.

A CUDA error spoils its process, and a kernel may hang. So after any failure, the next part gets a new worker.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    """What a part has found."""

    passed: bool
    text: str


class Part(NamedTuple):
    """One line of the benchmark's report."""

    name: str
    run: Callable[[], Verdict]
    limit_sec: float
    is_optional: bool = False
    """It is no failure if the time for all parts runs out before this one has ended."""


def run_parts(parts: Sequence[Part], deadline: float, start_method: str) -> list[str]:
    """Prints each part's verdict, and returns the names of those that failed. `deadline` is on the monotonic clock."""
    failed = []
    worker: _Worker | None = None
    try:
        for part in parts:
            began = time.monotonic()
            verdict = Verdict(passed=False, text="no time was left")
            if began < deadline:
                worker = worker or _Worker(start_method)
                verdict = worker.run(part.run, min(part.limit_sec, deadline - began))
            status = "ok" if verdict.passed else "FAILED"
            if not verdict.passed and part.is_optional and time.monotonic() >= deadline:
                status = "-"
            print(f"{status:6} {time.monotonic() - began:3.0f} s  {part.name}: {verdict.text}", flush=True)
            if status == "FAILED":
                failed.append(part.name)
            if worker and not verdict.passed:
                worker.end()
                worker = None
    finally:
        if worker:
            worker.end(grace_sec=3)
    return failed


class _Worker:
    def __init__(self, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,))
        self._process.start()
        other_end.close()

    def run(self, work: Callable[[], Verdict], limit_sec: float) -> Verdict:
        try:
            self._connection.send(work)
            if self._connection.poll(limit_sec):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return Verdict(passed=False, text=f"its process ended with status {self._process.exitcode}")
        return Verdict(passed=False, text=f"it did not end within {limit_sec:.0f} s")

    def end(self, grace_sec: float = 0) -> None:
        """Lets an idle worker leave, and then kills it with any processes that it has started."""
        self._connection.close()
        self._process.join(grace_sec)
        try:
            os.killpg(self._process.pid, signal.SIGKILL)
        except ProcessLookupError:  # it has ended, or has no group of its own yet
            self._process.kill()
        self._process.join(5)


def _serve(connection: Connection) -> None:
    os.setpgid(0, 0)
    while True:
        try:
            work = connection.recv()
        except EOFError:
            return
        try:
            verdict = work()
        except Exception as error:
            traceback.print_exc()
            verdict = Verdict(passed=False, text=f"{type(error).__name__}: {error}".splitlines()[0])
        connection.send(verdict)

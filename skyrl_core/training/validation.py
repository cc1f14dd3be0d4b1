"""Evaluations during training. They run behind it, one at a time."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from skyrl_core.tracking.metrics import evaluation_metrics
from skyrl_core.training.dispatcher import Dispatcher
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)


class Validation:
    def __init__(
        self, dispatcher: Dispatcher, tasks: Sequence[Task], record: Callable[[int, dict[str, float]], None]
    ) -> None:
        self._dispatcher, self._tasks, self._record = dispatcher, tasks, record
        self._requests: asyncio.Queue[tuple[int, bool]] = asyncio.Queue()
        self._running: int | None = None

    def begin(self, step: int, *, beside_training: bool) -> None:
        if self._running is not None:
            logger.warning("Step %d is not evaluated, because step %d's evaluation still runs", step, self._running)
        elif self._tasks:
            self._running = step
            self._requests.put_nowait((step, beside_training))

    async def wait(self) -> None:
        """For the evaluation's groups, each of which has a deadline."""
        await self._requests.join()

    async def run(self) -> None:
        while True:
            (step, beside_training), began = await self._requests.get(), time.monotonic()
            groups = await self._dispatcher.evaluate(self._tasks, step, beside_training=beside_training)
            self._record(step, evaluation_metrics(groups) | {"timing/eval": time.monotonic() - began})
            self._running = None
            self._requests.task_done()

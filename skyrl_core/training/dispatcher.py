"""Hands each group to the least busy rollout worker, and holds it to a deadline."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from skyrl_core.config.schema import Config
from skyrl_core.errors import ActorLostError
from skyrl_core.rollout.worker import GroupRequest
from skyrl_core.training.fleet import Fleet
from skyrl_core.trajectory import GroupSummary, Task


class Dispatcher:
    def __init__(self, config: Config, fleet: Fleet, earlier_starts: int = 0) -> None:
        self._config, self._fleet = config, fleet
        # A trial that is played again must not find the reward file of its first time.
        self._suffix = f"_resume{earlier_starts}" if earlier_starts else ""
        self._episodes_by_worker = [0] * config.rollout_workers
        self._last_progress = [0.0] * config.rollout_workers

    async def play(self, request: GroupRequest) -> GroupSummary:
        request, load = replace(request, name=request.name + self._suffix), self._episodes_by_worker
        worker = load.index(min(load))
        load[worker] += request.episodes
        playing = asyncio.create_task(self._fleet.call(self._fleet.workers[worker], "run_group", request))
        try:
            # A group may queue for trial slots for any time, so the deadline is on its worker's progress. A lost
            # group still meets it: the steps soon wait for that group, and then nothing else ends either.
            limit, began = self._config.trainer.timeouts.rollout_sec, time.monotonic()
            while not playing.done():
                left = max(began, self._last_progress[worker]) + limit - time.monotonic()
                if left <= 0:
                    raise ActorLostError(
                        f"rollout-{worker} finished no group within trainer.timeouts.rollout_sec={limit:g}; "
                        f"task {request.task.id} is still open"
                    )
                await asyncio.wait([playing], timeout=left)
            self._last_progress[worker] = time.monotonic()
            return playing.result()
        finally:
            playing.cancel()
            load[worker] -= request.episodes

    async def evaluate(self, tasks: Sequence[Task], step: int) -> list[GroupSummary]:
        places = asyncio.Semaphore(self._config.trainer.eval_batch_size)
        episodes = self._config.generator.eval_n_samples_per_prompt

        async def play(index: int, task: Task) -> GroupSummary:
            async with places:
                return await self.play(
                    GroupRequest(f"eval{step}-{index}", 0, replace(task, evaluation=True), episodes, None)
                )

        async with asyncio.TaskGroup() as groups:
            running = [groups.create_task(play(index, task)) for index, task in enumerate(tasks)]
        return [group.result() for group in running]

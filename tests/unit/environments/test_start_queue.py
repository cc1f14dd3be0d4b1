"""Trials start a few at a time, and none can keep the others from starting."""

import asyncio

from environments.terminal_bench.start_queue import StartQueue


class Trials:
    def __init__(self, queue, count):
        self.leave = {}
        self.tasks = [asyncio.create_task(self._run(queue, number)) for number in range(count)]

    async def _run(self, queue, number):
        async with queue.turn() as self.leave[number]:
            await asyncio.Event().wait()

    async def started(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return list(self.leave)


async def test_a_place_is_freed_once_and_goes_to_the_next_in_order():
    trials = Trials(StartQueue(places=2, max_turn_sec=1000), 6)
    assert await trials.started() == [0, 1]
    trials.leave[1]()
    trials.leave[1]()
    assert await trials.started() == [0, 1, 2]
    trials.tasks[1].cancel()  # which has left already
    trials.tasks[3].cancel()  # which has no place yet
    assert await trials.started() == [0, 1, 2]
    trials.tasks[0].cancel()
    assert await trials.started() == [0, 1, 2, 4]


async def test_starts_that_never_end_let_the_others_begin():
    trials = Trials(StartQueue(places=1, max_turn_sec=0.001), 4)
    async with asyncio.timeout(60):
        while len(await trials.started()) < 4:
            await asyncio.sleep(0.001)
    assert not any(task.done() for task in trials.tasks)

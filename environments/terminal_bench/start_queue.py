"""Lets a worker's trials start a few at a time, in their order.

Starting is mostly work for the processor. Trials that share it all finish late, and the engines idle until then.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

PLACES = 4
MAX_TURN_SEC = 0.25
"""A start that takes longer is waiting for something else, such as a provider, and lets the next one begin."""


class StartQueue:
    """The places for trials that are starting."""

    def __init__(self, places: int = PLACES, max_turn_sec: float = MAX_TURN_SEC) -> None:
        self._places = asyncio.Semaphore(places)
        self._max_turn_sec = max_turn_sec

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Callable[[], None]]:
        """Waits for a place, and yields a function that frees it. So do the turn's time limit and the block's end."""
        await self._places.acquire()
        has_place = True

        def leave() -> None:
            nonlocal has_place
            if has_place:
                has_place = False
                self._places.release()

        timer = asyncio.get_running_loop().call_later(self._max_turn_sec, leave)
        try:
            yield leave
        finally:
            timer.cancel()
            leave()

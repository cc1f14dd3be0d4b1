"""How the learner and the engines take turns on GPUs that they share.

Where both fit, neither leaves: the learner only gives back its cache, and never works while vLLM measures the memory.
Where they do not, a step goes through three states:

    sampling   the engines have their weights and their KV cache   the learner is on the host
    training   the engines sleep, and hold their requests          the learner has everything
    syncing    the engines have their weights                      the learner has its weights
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from skyrl_core.errors import RunError
from skyrl_core.placement.layout import Layout
from skyrl_core.runtime.deadlines import Deadlines
from skyrl_core.runtime.engine_actor import EngineClient
from skyrl_core.runtime.learner_group import LearnerGroup
from skyrl_core.runtime.pool import Pool


class NoTurnError(RunError):
    """The job was stopped while an engine started. That one cannot sleep, so the learner must stay on the host."""


class GpuTurns:
    """Gives the shared GPUs to one side or the other. With separate GPUs it does nothing."""

    def __init__(
        self,
        layout: Layout,
        learner: LearnerGroup,
        engines: Pool[EngineClient],
        deadlines: Deadlines,
        hold: Callable[[], None],
    ) -> None:
        """`hold` tells the workers that their requests are about to wait."""
        self._layout = layout
        self._learner = learner
        self._engines = engines
        self._deadline = deadlines.learner
        self._hold = hold
        self._lock = asyncio.Lock()
        self._start_was_cut_short = False

    @asynccontextmanager
    async def for_learner(self) -> AsyncIterator[None]:
        """Lets the learner work. Engines that fall asleep for that stay so, since only a sync can wake them."""
        if not self._layout.shares_gpus:
            yield
            return
        async with self._lock:
            if self._layout.engines_sleep:
                if self._start_was_cut_short:
                    raise NoTurnError("An engine that has not finished starting holds the learner's GPU")
                self._hold()
                await self._engines.ask_all(EngineClient.sleep)
                await self._deadline.wait("Bringing the learner back to its GPUs", self._learner.unpark())
            yield

    @asynccontextmanager
    async def for_export(self) -> AsyncIterator[None]:
        """Lets the learner gather its weights one by one. Engines may sample meanwhile, but none may start."""
        async with self._lock:
            yield

    @asynccontextmanager
    async def for_new_engine(self) -> AsyncIterator[None]:
        """Lets an engine start. It waits for the learner's present work, and the next waits for it."""
        if not self._layout.shares_gpus:
            yield
            return
        async with self._lock:
            try:
                await self.make_room()
                yield
            except asyncio.CancelledError:
                self._start_was_cut_short = True
                raise

    async def begin_sync(self, engines: Sequence[EngineClient]) -> None:
        """Gets both sides' weights onto the GPUs, during the learner's turn."""
        await self.make_room(keep_weights=True)
        if self._layout.engines_sleep:
            await asyncio.gather(*(engine.wake_weights() for engine in engines))

    async def make_room(self, *, keep_weights: bool = False) -> None:
        """Has the learner give back all the memory that the layout promises to the engines."""
        if self._layout.shares_gpus:
            await self._deadline.wait("Making room for the engines", self._learner.make_room(keep_weights))

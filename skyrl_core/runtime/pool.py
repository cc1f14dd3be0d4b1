"""The actors of one role. One that dies, hangs or wears out is replaced, while the others go on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from skyrl_core.errors import RunError
from skyrl_core.runtime.deadlines import Deadlines

logger = logging.getLogger(__name__)

_PING_INTERVAL_SEC = 1.0
# An actor counts as silent once a ping has waited for this share of its deadline, long before it is given up.
_SILENT_SHARE = 0.1


@dataclass(frozen=True)
class Worn:
    """An actor's answer to a ping when it wants to be replaced. It gets no new work, and goes once it has none."""

    load: int
    reason: str


class PoolMember(Protocol):
    """What a pool needs of its actors' clients."""

    name: str

    async def ping(self) -> int | Worn | None:
        """Returns the actor's load, if it has one."""

    async def close(self) -> None:
        """Lets the actor clean up before it is killed."""

    def kill(self) -> None:
        """Ends the actor at once."""


@dataclass
class _Slot[A]:
    """One place in a pool, which a succession of actors fills."""

    actor: A
    ready: bool = False
    silent: bool = False
    worn: bool = False
    loss: Exception | None = None
    load: int = 0
    jobs: int = 0
    replacements: int = 0
    """The lost actors that have been replaced."""
    renewals: int = 0
    """The worn actors that have been replaced. No work is lost to them, so they have no limit."""


class Pool[A: PoolMember]:
    """A fixed number of slots, each of which `supervise` keeps filled with a working actor."""

    def __init__(
        self,
        *,
        spawn: Callable[[int], A],
        start: Callable[[int, A], Awaitable[None]],
        on_change: Callable[[], None],
        deadlines: Deadlines,
        max_replacements: int,
    ) -> None:
        """`spawn` and `start` take the index of a slot, and `max_replacements` holds for each slot."""
        self._spawn = spawn
        self._start = start
        self._on_change = on_change
        self._deadlines = deadlines
        self._max_replacements = max_replacements
        self.turn_to_replace: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        """A replacement starts inside this, and the wait for that does not count against its deadline."""
        self._slots: list[_Slot[A]] = []
        self._changed = asyncio.Event()

    @property
    def ready(self) -> list[A]:
        """The actors that have started and are not lost."""
        return [slot.actor for slot in self._slots if slot.ready]

    @property
    def accepting(self) -> list[A]:
        """The actors that may be given new work."""
        return [slot.actor for slot in self._slots if slot.ready and not slot.worn]

    @property
    def by_slot(self) -> list[A]:
        """Each slot's actor, whatever its state."""
        return [slot.actor for slot in self._slots]

    @property
    def responsive_by_slot(self) -> list[A | None]:
        """Each slot's actor, or None where that is lost, still starting or late with a ping."""
        return [slot.actor if slot.ready and not slot.silent else None for slot in self._slots]

    @property
    def load(self) -> int:
        """The sum of the loads that the actors have last reported."""
        return sum(slot.load for slot in self._slots if slot.ready)

    @property
    def replacements(self) -> int:
        """The number of actors that have been replaced, lost or worn."""
        return sum(slot.replacements + slot.renewals for slot in self._slots)

    def spawn(self, count: int) -> None:
        """Makes the slots, and a process for each."""
        self._slots = [_Slot(self._spawn(index)) for index in range(count)]

    async def start(self) -> None:
        """Waits until every slot's first actor is ready."""
        await asyncio.gather(*map(self._start_slot, range(len(self._slots))))

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition on the pool's actors. `supervise` raises if a slot cannot be filled."""
        while not condition():
            await self._changed.wait()

    @contextmanager
    def using(self, actor: A) -> Iterator[None]:
        """Keeps a worn actor from being replaced meanwhile."""
        slot = next(slot for slot in self._slots if slot.actor is actor)
        slot.jobs += 1
        try:
            yield
        finally:
            slot.jobs -= 1

    def give_up(self, actor: A, cause: Exception) -> None:
        """Kills the actor and has it replaced, unless that is under way."""
        for slot in self._slots:
            if slot.actor is actor and slot.loss is None:
                slot.ready = False
                slot.loss = cause
                actor.kill()
                self._announce()

    async def ask[T](self, actor: A, question: Callable[[A], Awaitable[T]]) -> T | None:
        """Makes a call that a healthy actor answers at once. One that does not is given up, and the answer is None."""
        try:
            return await self._deadlines.ping.wait(f"A call to {actor.name}", question(actor))
        except RunError as error:
            self.give_up(actor, error)
            return None

    async def ask_all[T](self, question: Callable[[A], Awaitable[T]]) -> list[T]:
        """Asks every ready actor, and returns the answers that came."""
        answers = await asyncio.gather(*(self.ask(actor, question) for actor in self.ready))
        return [answer for answer in answers if answer is not None]

    async def supervise(self) -> None:
        """Pings the actors and replaces them. It raises when one slot has used up its replacements."""
        async with asyncio.TaskGroup() as supervisors:
            for index in range(len(self._slots)):
                supervisors.create_task(self._supervise_slot(index))

    async def _supervise_slot(self, index: int) -> None:
        slot = self._slots[index]
        limit = self._max_replacements
        while True:
            if worn := await self._watch(slot):
                slot.renewals += 1
                logger.warning("%s is replaced, because it has %s", slot.actor.name, worn.reason)
                await self.ask(slot.actor, lambda actor: actor.close())
                self.give_up(slot.actor, RunError(worn.reason))
            elif slot.replacements == limit:
                raise RunError(f"{slot.loss} (after trainer.max_restarts={limit} replacements)") from slot.loss
            else:
                slot.replacements += 1
                logger.warning("%s. Replacement %d of at most %d", slot.loss, slot.replacements, limit)
            async with self.turn_to_replace():
                await self._replace(index)

    async def _replace(self, index: int) -> None:
        slot = self._slots[index]
        slot.actor = self._spawn(index)
        slot.loss = None
        slot.load = 0
        slot.worn = False
        slot.silent = False
        try:
            await self._deadlines.startup.wait(f"The start of {slot.actor.name}", self._start_slot(index))
            logger.info("%s is back", slot.actor.name)
        except RunError as error:
            self.give_up(slot.actor, error)

    async def _watch(self, slot: _Slot[A]) -> Worn | None:
        """Returns None when the actor is lost, or its answer when it is worn and has no work left."""
        while slot.loss is None:
            answer = await self._ping(slot)
            worn = answer if isinstance(answer, Worn) else None
            slot.load = answer.load if isinstance(answer, Worn) else answer or 0
            if slot.worn != bool(worn):
                slot.worn = bool(worn)
                self._announce()
            if worn and not slot.jobs:
                return worn
            await asyncio.sleep(_PING_INTERVAL_SEC)
        return None

    async def _ping(self, slot: _Slot[A]) -> int | Worn | None:
        """Announces an actor that is late with its answer, or an engine's hang would pass for a model's timeout."""
        patience = _SILENT_SHARE * self._deadlines.ping.seconds
        timer = asyncio.get_running_loop().call_later(patience, self._set_silent, slot, True)
        try:
            answer = await self.ask(slot.actor, lambda actor: actor.ping())
        finally:
            timer.cancel()
        self._set_silent(slot, False)
        return answer

    def _set_silent(self, slot: _Slot[A], silent: bool) -> None:
        if slot.silent != silent:
            slot.silent = silent
            self._announce()

    async def _start_slot(self, index: int) -> None:
        slot = self._slots[index]
        await self._start(index, slot.actor)
        slot.ready = True
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self._on_change()

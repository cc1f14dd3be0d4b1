"""Remembers which attempts are open, so that a worker's successor can remove what a killed one left outside itself."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)

_AT_ONCE = 8
_DISCARD_SEC = 300


class Leftovers:
    def __init__(
        self, folder: Path, worker: int, workers: int, discard: Callable[[Task, str], Awaitable[None]] | None
    ) -> None:
        self._folder, self._discard = folder / str(worker), discard
        # A resumed run may have fewer workers.
        self._found = [path for path in folder.glob("[0-9]*/*.json") if int(path.parent.name) % workers == worker]
        if discard:
            self._folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def open(self, task: Task, name: str) -> Iterator[None]:
        file = self._folder / f"{name}.json"
        if self._discard:
            file.write_text(json.dumps({"format_version": 1, "task": asdict(task)}))
        try:
            yield
        finally:
            if self._discard:
                file.unlink(missing_ok=True)

    async def remove(self) -> None:
        """What cannot be removed is logged, and left for the next start."""
        places = asyncio.Semaphore(_AT_ONCE)

        async def remove_one(file: Path) -> None:
            try:
                async with places, asyncio.timeout(_DISCARD_SEC):
                    if self._discard and (text := file.read_text()):  # empty if its attempt never began
                        await self._discard(Task(**json.loads(text)["task"]), file.stem)
                file.unlink()
            except Exception:
                logger.exception("What %s left could not be removed", file.stem)

        await asyncio.gather(*map(remove_one, self._found))

"""Brings together what an engine's ranks send by CUDA IPC, since vLLM's processes take one call together."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any


class SharedChunks:
    """Collects a chunk for each of an engine's processes, and has them loaded when the last is there."""

    def __init__(self, size: int, load: Callable[[list[dict[str, Any]]], Awaitable[object]]) -> None:
        self._size = size
        self._load = load
        self._chunks: dict[int, dict[str, Any]] = {}
        self._complete = asyncio.Event()
        self._loading: asyncio.Task[None] | None = None

    async def add(self, process: int, chunk: dict[str, Any]) -> None:
        """Returns once all processes have loaded their chunks, so that the rank may fill its buffer again."""
        self._loading = self._loading or asyncio.create_task(self._load_when_complete(self._chunks, self._complete))
        loading = self._loading
        self._chunks[process] = chunk
        if len(self._chunks) == self._size:
            self._end_round()
        await loading

    def abandon(self) -> None:
        """Fails the calls that still wait for another rank's chunk."""
        self._end_round()

    def _end_round(self) -> None:
        self._complete.set()
        self._chunks = {}
        self._complete = asyncio.Event()
        self._loading = None

    async def _load_when_complete(self, chunks: dict[int, dict[str, Any]], complete: asyncio.Event) -> None:
        await complete.wait()
        if len(chunks) < self._size:
            raise RuntimeError("the weight transfer was aborted")
        await self._load([chunks[process] for process in range(self._size)])

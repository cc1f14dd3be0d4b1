"""How an engine brings its ranks' chunks together."""

import asyncio

import pytest

from skyrl_core.inference.shared_chunks import SharedChunks


async def test_a_rank_waits_until_all_have_sent_and_an_abort_leaves_nothing_behind():
    loaded = []

    async def load(chunks):
        await asyncio.sleep(0.01)
        loaded.append(chunks)

    async def rank(process):
        for number in range(3):
            await chunks.add(process, (process, number))
            assert len(loaded) > number, "its buffer would be overwritten too early"

    chunks = SharedChunks(2, load)
    left_alone = asyncio.create_task(chunks.add(0, "stale"))
    await asyncio.sleep(0.01)
    chunks.abandon()
    with pytest.raises(RuntimeError, match="aborted"):
        await left_alone
    await asyncio.gather(rank(1), rank(0))
    assert loaded == [[(0, number), (1, number)] for number in range(3)]

"""Where the servers are that a sandbox reaches through its proxy, and what they send."""

import asyncio
import random

ORIGIN = "127.0.0.2"  # the sandbox's no_proxy keeps 127.0.0.1 for its own servers
PAYLOAD = random.Random(0).randbytes(3_000_000)


async def join(reader, writer, port, first=b""):
    far_reader, far_writer = await asyncio.open_connection(ORIGIN, port)
    far_writer.write(first)

    async def copy(source, sink):
        try:
            while data := await source.read(65536):
                sink.write(data)
                await sink.drain()
        finally:
            sink.close()

    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

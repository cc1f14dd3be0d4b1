"""Ports for servers that insist on binding their own."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Yields a free port, which Linux gives to no other program until the block ends.

    The socket that holds it does not listen. So a server that is told the port can bind it, if it sets `SO_REUSEADDR`.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]

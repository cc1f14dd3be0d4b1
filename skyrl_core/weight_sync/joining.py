"""The deadline on joining a transfer group, which neither NCCL nor gloo keeps by itself."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Protocol

JOIN_SEC = 120
"""No abort signal can end the wait for a member that has died before it joined. This is below the default of
`ping_sec`, so that the other members answer again before they are given up."""


class Communicator(Protocol):
    """What a join returns."""

    def destroy(self) -> None:
        """Leaves the group."""


def join_in_time[C: Communicator](join: Callable[[], C]) -> C:
    """Runs `join` in a thread, which is left behind with a `TimeoutError` if it takes longer than `JOIN_SEC`."""
    joined: Future[C] = Future()

    def run() -> None:
        try:
            joined.set_result(join())
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if wait([joined], JOIN_SEC).done:
        return joined.result()
    joined.add_done_callback(_leave)
    raise TimeoutError(f"not all members joined the weight transfer within {JOIN_SEC:g} s")


def _leave[C: Communicator](joined: Future[C]) -> None:
    if not joined.exception():
        joined.result().destroy()

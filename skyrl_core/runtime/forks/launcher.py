"""Has the fork server run a Python command, passes signals on to the fork, and ends as the fork does.

usage: python -IS launcher.py SOCKET ARGUMENT ...

It runs without site-packages, so it imports only the standard library.
"""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple, NoReturn

DESCRIPTORS = 250
"""A fork can inherit the descriptors below this number. One message carries at most 253."""
MESSAGE_BYTES = 2**20
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Request(NamedTuple):
    """A command, and what its process would have inherited. The descriptors themselves travel beside it."""

    arguments: list[str]
    variables: dict[str, str]
    directory: str
    descriptors: list[int]
    blocked_signals: list[int]
    launcher: int


def launch(address: str, arguments: list[str]) -> NoReturn:
    """Runs `python ARGUMENTS`, in a fork if the server at `address` makes one."""
    blocked = [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, [])]
    request = Request(arguments, dict(os.environ), os.getcwd(), _inherited_descriptors(), blocked, os.getpid())
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        if fork := _ask(server, address, request):
            for descriptor in request.descriptors:  # or the other end of a pipe would not see the fork close it
                os.close(descriptor)
            _stand_for(fork, server)
    os.execv(sys.executable, [sys.executable, *arguments])


def _inherited_descriptors() -> list[int]:
    inherited = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own is closed by now
            os.fstat(descriptor)
            inherited.append(descriptor)
    return inherited


def _ask(server: socket.socket, address: str, request: Request) -> int | None:
    """Returns the fork's process id, or None if the server has refused or gone."""
    if max(request.descriptors, default=0) >= DESCRIPTORS:
        return None
    try:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps(tuple(request))], request.descriptors)
        return int(server.recv(32))
    except (OSError, ValueError):
        return None


def _stand_for(fork: int, server: socket.socket) -> NoReturn:
    def pass_on(number: int, frame: object = None) -> None:
        with suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    try:
        status = int(server.recv(32))
    except (OSError, ValueError):  # without the server, nobody would end the fork when this process is killed
        pass_on(signal.SIGKILL)
        status = -signal.SIGKILL
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    launch(sys.argv[1], sys.argv[2:])

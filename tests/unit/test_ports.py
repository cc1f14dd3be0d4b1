"""A reserved port, in a network namespace with so few ports that a released one is always taken."""

import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

RIVALS = """
import socket
from contextlib import suppress
from pathlib import Path

from scripts.nemo_gym_servers import reserved
from skyrl_core.ports import reserved_port

Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40000 40003")
rivals = []
with {reservation} as port:
    with suppress(OSError):
        while True:
            rivals.append(socket.create_server(("127.0.0.1", 0)))
    socket.create_server(("127.0.0.1", port)).close()
print(len(rivals), socket.create_server(("127.0.0.1", 0)).getsockname()[1] == port)
"""


@pytest.mark.parametrize("reservation", ["reserved_port('127.0.0.1')", "reserved(0)"])
def test_only_a_server_that_is_told_the_port_gets_it_until_the_block_ends(tmp_path, reservation):
    offline = [sys.executable, "-m", "tests.support.loopback_only", tmp_path / "attempts", "up"]
    command = [*offline, sys.executable, "-c", RIVALS.format(reservation=reservation)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "3 True\n", result.stderr

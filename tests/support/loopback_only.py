"""Runs a command in a network namespace that has only loopback, and counts its attempts to reach anything else.

usage: loopback_only.py COUNT_FILE up|down COMMAND...

The kernel counts every connect or send for which it has no route, from any process and any library.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter_namespace():
    uid, gid = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWNET | (os.CLONE_NEWUSER if uid else 0))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")


def unroutable_attempts():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    count = int(values[names.index("OutNoRoutes")])
    if (ipv6 := Path("/proc/net/snmp6")).exists():
        count += int(dict(line.split() for line in ipv6.read_text().splitlines())["Ip6OutNoRoutes"])
    return count


if __name__ == "__main__":
    count_file, loopback, *command = sys.argv[1:]
    enter_namespace()
    if loopback == "up":
        with socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    status = subprocess.call(command)
    Path(count_file).write_text(str(unroutable_attempts()))
    sys.exit(status)

"""Requests from a real sandbox, through the proxy, to listed and unlisted hosts."""

import asyncio
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from environments.network import hosts, policy
from environments.network.egress import PORT, Egress
from tests.support.jobs import ROOT
from tests.support.origins import ORIGIN, PAYLOAD, join


async def test_opening_fails_without_a_private_network_or_with_a_bad_proxy(monkeypatch):
    with pytest.raises(OSError, match="no network namespace of its own"):
        await Egress.open(os.getpid())
    monkeypatch.setenv("https_proxy", "ftp://me:secret@proxy.test")
    with pytest.raises(OSError, match="https_proxy") as caught:
        await Egress.open(os.getpid())
    assert "secret" not in str(caught.value)


async def test_only_listed_hosts_are_reached_and_only_through_the_proxy(make_box, origin):
    box = await make_box()
    url = f"http://{origin.address}/a?b"
    assert f"{origin.address} is not among the hosts" in await box.curl(url)
    assert "[403 000]" in await box.curl("https://Other.test/")
    assert origin.requests == []

    await box.egress.allow([origin.address])
    assert await box.curl(url) == f"<{origin.address}/a?b> [000 200]"
    assert await box.curl("--proxytunnel", url) == f"<{origin.address}/a?b> [200 200]"
    fetch = f"import urllib.request as u; print(u.urlopen('{url}').read().decode()); u.urlopen('https://other.test')"
    said = await box.run("python3", "-c", fetch)
    assert f"<{origin.address}/a?b>" in said and "403 other.test is not among" in said
    assert "[000 000]" in await box.curl("--noproxy", "*", url)
    assert (box.egress.refused, box.egress.outages) == ([origin.address, "other.test"], [])

    assert "[000 403]" in await (await make_box()).curl(url)
    assert PORT not in [each.laddr.port for each in psutil.Process().net_connections()]
    with pytest.raises(OSError, match="Address already in use"):
        await Egress.open(box.sandbox.host_pid)


async def test_large_bodies_pass_unchanged_both_ways(make_box, origin):
    box = await make_box(origin.address)
    script = f"""
        for way in --no-proxytunnel --proxytunnel --http1.0; do
            curl -sS $way -o /tmp/payload http://{origin.address}/payload
            curl -sS $way -w '\\n' -T /tmp/payload http://{origin.address}/digest
        done
        curl -sS -T - http://{origin.address}/digest < /tmp/payload
    """
    assert (await box.bash(script)).split() == [hashlib.sha256(PAYLOAD).hexdigest()] * 4


async def test_tls_passes_through_a_tunnel(make_box, origin, serve, certificate):
    path, context = certificate
    port = await serve(lambda reader, writer: join(reader, writer, origin.port), host=ORIGIN, port=0, ssl=context)
    box = await make_box(f"{ORIGIN}:{port}")
    script = f"cat > /tmp/ca; curl -sS --cacert /tmp/ca https://{ORIGIN}:{port}/x"
    assert await box.bash(script, stdin=path.read_bytes()) == f"<{ORIGIN}:{port}/x>"


async def test_each_pipelined_request_is_checked_and_gets_its_own_host_header(make_box, origin, names, public):
    names.update(dict.fromkeys(["a.test", "b.test", "unlisted.example"], ORIGIN))
    box = await make_box(f"*.test:{origin.port}")
    rest = "HTTP/1.1\r\nHost: unlisted.example\r\nProxy-Connection: keep-alive\r\n"
    said = await box.raw(
        f"GET http://a.test:{origin.port}/1 {rest}\r\n"
        f"GET http://unlisted.example:{origin.port}/2 {rest}\r\n"
        f"HEAD http://unlisted.example:{origin.port}/3 {rest}\r\n"
        f"HEAD http://a.test:{origin.port}/4 {rest}\r\n"
        f"POST http://B.test:{origin.port}/5 {rest}Connection: close, transfer-encoding\r\n"
        "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
    )
    assert re.findall(r"HTTP/1.1 (\d+)", said) == ["200", "403", "403", "200", "200"]
    arrived = [(request.host.partition(":")[0], request.path) for request in origin.requests]
    assert arrived == [("a.test", "/1"), ("a.test", "/4"), ("b.test", "/5")]
    assert set(origin.requests[-1].headers) == {"Host", "Transfer-Encoding", "Connection"}


async def test_a_listed_name_that_resolves_to_loopback_is_refused(make_box, origin, names):
    names.update({"files.test": ORIGIN, "localhost": ORIGIN})
    box = await make_box(f"files.test:{origin.port}", f"localhost:{origin.port}")
    assert "resolves to an address that no sandbox" in await box.curl(f"http://files.test:{origin.port}/")
    assert "[403 000]" in await box.curl("--proxytunnel", f"http://files.test:{origin.port}/")
    assert (origin.requests, box.egress.outages) == ([], [])
    assert "[000 200]" in await box.curl("--noproxy", "", f"http://localhost:{origin.port}/")


async def test_a_new_list_closes_only_the_connections_that_it_does_not_cover(make_box, serve, until):
    writers = {}

    async def hold(reader, writer):
        writers[writer.get_extra_info("sockname")[1]] = writer
        await reader.read()

    kept, dropped = await serve(hold), await serve(hold)
    box = await make_box(f"{ORIGIN}:{kept}", f"{ORIGIN}:{dropped}")
    clients = {
        port: asyncio.create_task(box.raw(f"CONNECT {ORIGIN}:{port} HTTP/1.0\r\n\r\n")) for port in (kept, dropped)
    }
    await until(lambda: len(writers) == 2)
    await box.egress.allow([f"{ORIGIN}:{kept}"])
    for writer in writers.values():
        writer.write(b"later")
    writers[kept].close()
    assert (await clients[kept]).endswith("later")
    assert "later" not in await clients[dropped]


async def test_an_outage_lasts_until_the_host_is_reached_or_the_list_is_replaced(make_box, serve, closed):
    address = f"{ORIGIN}:{closed.getsockname()[1]}"
    box = await make_box(address, "gone.test")
    assert "[000 502]" in await box.curl(f"http://{address}/")
    assert "[502 000]" in await box.curl("https://gone.test/")
    gone = "gone.test:443 (its name was not resolved: no address)"
    assert box.egress.outages == [f"{address} (Connection refused)", gone]

    await serve(lambda reader, writer: reader.read(1), sock=closed.dup())
    assert "gave no valid response" in await box.curl(f"http://{address}/")
    assert box.egress.outages == [gone]
    await box.egress.allow(["gone.test"])
    assert box.egress.outages == box.egress.failures == []


async def test_a_made_up_name_or_port_is_no_outage(make_box, origin, names, public, closed, monkeypatch):
    unserved = closed.getsockname()[1]
    for module in (hosts, policy):
        monkeypatch.setattr(module, "DEFAULT_PORTS", (unserved, origin.port))
    names.update({"files.test": ORIGIN, "no-dns.wild.test": socket.EAI_AGAIN})
    box = await make_box("files.test", "*.wild.test")
    assert "[000 502]" in await box.curl(f"http://made-up.wild.test:{origin.port}/")
    assert "[000 502]" in await box.curl(f"http://files.test:{unserved}/")
    assert "[000 403]" in await box.curl("http://files.test:1/")
    assert (box.egress.outages, len(box.egress.failures)) == ([], 2)
    await box.curl(f"http://no-dns.wild.test:{origin.port}/")
    assert [outage.partition(":")[0] for outage in box.egress.outages] == ["no-dns.wild.test"]


OWNER = """
import asyncio, concurrent.futures.thread, os, sys
from environments.network.egress import Egress
from environments.sandbox.layout import BASE_ENV, Limits
from environments.sandbox.runtime import Sandbox

async def main():
    sandbox = Sandbox(Limits())
    await sandbox.start()
    egress = await Egress.open(sandbox.host_pid)
    await egress.allow([sys.argv[1]])
    done = await sandbox.run(["curl", "-sS", f"http://{sys.argv[1]}/"], env=BASE_ENV | egress.variables)
    print(os.geteuid() != 0, done.stdout.decode())
    await egress.close()
    await sandbox.stop()

if os.geteuid() == 0:  # after the imports, which that user may not be able to read
    os.setgroups([]); os.setgid(12345); os.setuid(12345)
    sys.executable = f"{sys.argv[2]}/bin/python"
    os.environ["LD_LIBRARY_PATH"] = f"{sys.argv[2]}/lib"
asyncio.run(main())
"""


def copy_interpreter(folder):
    """As much of this Python as starts and has sockets, for a user who may not enter the folder that it lies in."""
    prefix, library = Path(sys.base_prefix), Path(sysconfig.get_path("stdlib"))
    files = [library / "os.py", *library.glob("encodings/*.py"), *library.glob("lib-dynload/_socket.*")]
    copies = {folder / file.relative_to(prefix): file for file in [*files, *prefix.glob("lib/libpython3.*.so.*")]}
    for copy, file in (copies | {folder / "bin/python": sys.executable}).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


async def test_it_works_for_an_unprivileged_owner(origin):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # tmp_path is closed to other users
        if os.geteuid() == 0:
            copy_interpreter(Path(folder))
        command = [sys.executable, "-c", OWNER, origin.address, folder]
        said = await asyncio.to_thread(subprocess.check_output, command, cwd=ROOT, text=True, timeout=60)
    assert said == f"True <{origin.address}/>\n"

"""Sandboxes with the proxy that leads to listed hosts. Every server and upstream proxy is on loopback."""

import asyncio
import hashlib
import logging
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest
from aiohttp import web

from environments.network import dialer
from environments.network.egress import PORT, Egress
from environments.network.trust import CERTIFICATE_VARIABLES, PROXY_VARIABLES
from environments.sandbox.layout import BASE_ENV, Limits
from environments.sandbox.runtime import Sandbox
from tests.support.origins import ORIGIN, PAYLOAD


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The resolver's whole knowledge: an address or an error for each name. The host has no settings of its own."""
    for name in (*PROXY_VARIABLES, *map(str.upper, PROXY_VARIABLES), *CERTIFICATE_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    known = {ORIGIN: ORIGIN}

    def look_up(host, port):
        found = known.get(host, socket.EAI_NONAME)
        if isinstance(found, int):
            raise socket.gaierror(found, "no address")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (found, port))]

    monkeypatch.setattr(dialer, "look_up", look_up)
    return known


@pytest.fixture
def public(monkeypatch):
    """Names may resolve to the test's servers, as if those had a public address."""
    monkeypatch.setattr(dialer, "may_connect", lambda host, address: address == ORIGIN)


class Box:
    """A sandbox with its proxy."""

    def __init__(self, sandbox, proxy):
        self.sandbox, self.egress = sandbox, proxy

    async def run(self, *argv, stdin=b""):
        done = await self.sandbox.run(argv, env=BASE_ENV | self.egress.variables, stdin=stdin, timeout_sec=60)
        return (done.stdout + done.stderr).decode(errors="replace")

    async def bash(self, script, stdin=b""):
        return await self.run("bash", "-c", script, stdin=stdin)

    async def curl(self, *arguments):
        return await self.run("curl", "-sS", "-w", " [%{http_connect} %{http_code}]", *arguments)

    async def raw(self, request):
        """Everything that the proxy answers to some bytes, until it closes the connection."""
        return await self.bash(f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; cat >&3; cat <&3", stdin=request.encode())


@pytest.fixture
async def make_box(caplog):
    sandboxes, proxies = [], []

    async def make(*listed):
        sandboxes.append(Sandbox(Limits()))
        await sandboxes[-1].start()
        proxies.append(await Egress.open(sandboxes[-1].host_pid))
        await proxies[-1].allow(listed)
        return Box(sandboxes[-1], proxies[-1])

    yield make
    for proxy in proxies:
        await proxy.close()
    for sandbox in sandboxes:
        await sandbox.stop()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


class Origin:
    """A web server that remembers its requests."""

    def __init__(self):
        self.requests = []

    async def handle(self, request):
        self.requests.append(request)
        if request.path == "/payload":
            return web.Response(body=PAYLOAD)
        if request.path == "/digest":
            return web.Response(text=hashlib.sha256(await request.content.read()).hexdigest())
        return web.Response(text=f"<{request.host}{request.raw_path}>")


@pytest.fixture
async def origin():
    server = Origin()
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", server.handle)
    runner = web.AppRunner(application, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, ORIGIN, 0).start()
    server.port = runner.addresses[0][1]
    server.address = f"{ORIGIN}:{server.port}"
    yield server
    await runner.cleanup()


@pytest.fixture
async def serve():
    """Start a TCP server from a handler, and give its port."""
    servers, tasks = [], []

    async def start(handler, **options):
        async def handle(reader, writer):
            tasks.append(asyncio.current_task())
            with suppress(OSError, EOFError, asyncio.CancelledError):
                await handler(reader, writer)
            writer.close()

        servers.append(await asyncio.start_server(handle, **options or {"host": ORIGIN, "port": 0}))
        return servers[-1].sockets[0].getsockname()[1]

    yield start
    for server in servers:
        server.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks)


@pytest.fixture
def closed():
    """A socket whose port refuses connections, until it listens."""
    with socket.socket() as bound:
        bound.bind((ORIGIN, 0))
        yield bound


@pytest.fixture
def certificate(tmp_path):
    """A self-signed certificate for the test's servers, and a context that serves it."""
    path, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    command += f" -addext subjectAltName=IP:{ORIGIN}"
    subprocess.run([*command.split(), "-out", path, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return path, context

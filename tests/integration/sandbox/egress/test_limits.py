"""The proxy's bounds on bad requests, silence, connections and buffers, and what closing it frees."""

import asyncio
import gc
import threading
from contextlib import suppress

import psutil
import pytest

from environments.network import connection, dialer, egress, policy, streams
from environments.network.egress import PORT
from tests.support.origins import ORIGIN


async def test_bad_requests_are_answered_and_the_record_is_bounded(make_box, origin):
    box = await make_box(origin.address)
    rest = " HTTP/1.0\r\n\r\n"
    for request, status in {
        "\x16\x03\x01 nonsense\r\n\r\n": 400,
        f"GET /path{rest}": 400,
        f"GET http://{origin.address}@other.test/{rest}": 400,
        f"GET http://{'a' * 300}/{rest}": 400,
        f"CONNECT {ORIGIN}{rest}": 400,
        f"CONNECT {origin.address} HTTP/1.0\r\nContent-Length: 1\r\n\r\nx": 400,
        f"CONNECT {ORIGIN}:99999{rest}": 403,
        f"GET http://{origin.address}/ HTTP/1.0\r\nX: {'a' * 40_000}\r\n\r\n": 431,
        f"PUT http://other.test/ HTTP/1.0\r\nContent-Length: 900000\r\n\r\n{'a' * 900_000}": 403,
    }.items():
        assert (await box.raw(request)).startswith(f"HTTP/1.1 {status} "), request[:50]
    assert origin.requests == []
    assert (await box.curl("http://host[1-100].test/")).count("[000 403]") == 100
    assert len(box.egress.refused) == policy.MAX_RECORDS
    assert "[000 200]" in await box.curl(f"http://{origin.address}/")


async def test_silent_peers_are_dropped(make_box, serve, monkeypatch):
    port = await serve(lambda reader, writer: asyncio.Event().wait())
    monkeypatch.setenv("https_proxy", f"http://{ORIGIN}:{port}")
    box = await make_box(f"{ORIGIN}:{port}", "files.test:443")
    with monkeypatch.context() as patch:
        patch.setattr(connection, "REQUEST_SEC", 0.05)
        assert await box.bash(f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; cat <&3; echo ended") == "ended\n"
    with monkeypatch.context() as patch:
        patch.setattr(streams, "IDLE_SEC", 0.5)
        script = f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; cat >&3; cat <&3; echo ended"
        said = await box.bash(script, stdin=f"CONNECT {ORIGIN}:{port} HTTP/1.0\r\n\r\n".encode())
        assert said.startswith("HTTP/1.1 200") and said.endswith("ended\n")
    monkeypatch.setattr(dialer, "CONNECT_SEC", 0.2)
    assert "[502 000]" in await box.curl("https://files.test/")
    assert len(box.egress.outages) == 1


async def test_connections_beyond_the_limit_wait_their_turn(make_box, origin, monkeypatch):
    monkeypatch.setattr(egress, "MAX_CONNECTIONS", 2)
    box = await make_box(origin.address)
    script = f"""
        exec 3<>/dev/tcp/127.0.0.1/{PORT} 4<>/dev/tcp/127.0.0.1/{PORT} 5<>/dev/tcp/127.0.0.1/{PORT}
        printf 'GET http://{origin.address}/ HTTP/1.0\\r\\n\\r\\n' >&5
        read -t 0.3 -u 5 || echo waiting
        exec 3>&-
        head -1 <&5
    """
    assert (await box.bash(script)).split() == ["waiting", "HTTP/1.1", "200", "OK"]


@pytest.mark.parametrize("request_line", ["CONNECT {}", "GET http://{}/"])
async def test_a_client_that_does_not_read_holds_the_server_back(make_box, serve, request_line):
    sent = asyncio.get_running_loop().create_future()

    async def flood(reader, writer):
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        with suppress(TimeoutError):
            for megabytes in range(200):  # noqa: B007
                writer.write(bytes(2**20))
                await asyncio.wait_for(writer.drain(), 0.3)
        sent.set_result(megabytes)
        writer.transport.abort()

    address = f"{ORIGIN}:{await serve(flood)}"
    box = await make_box(address)
    request = f"{request_line.format(address)} HTTP/1.0\\r\\n\\r\\n"
    await box.bash(f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; printf '{request}' >&3; setsid -f sleep 600 &> /dev/null")
    assert await sent < 100  # the kernel's buffers hold some


async def test_closing_frees_everything(make_box, serve, until):
    def holdings():
        gc.collect()
        threads = {thread for thread in threading.enumerate() if thread.name.startswith("egress")}
        return psutil.Process().num_fds(), threads, asyncio.all_tasks()

    readers = []

    async def hold(reader, writer):
        readers.append(reader)
        await reader.read()

    address = f"{ORIGIN}:{await serve(hold)}"
    fds, threads, tasks = holdings()
    box = await make_box(address)
    script = f"""
        exec 3<>/dev/tcp/127.0.0.1/{PORT} 4<>/dev/tcp/127.0.0.1/{PORT} 5<>/dev/tcp/127.0.0.1/{PORT}
        printf 'PUT http://{address}/ HTTP/1.0\\r\\nContent-Length: 9\\r\\n\\r\\n' >&4
        printf 'CONNECT {address} HTTP/1.0\\r\\n\\r\\n' >&5
        head -1 <&5
        setsid -f sleep 600 &> /dev/null
    """
    assert "200" in await box.bash(script)
    await until(lambda: len(readers) == 2)
    await box.egress.close()
    await until(lambda: all(reader.at_eof() for reader in readers))
    assert "[000 000]" in await box.curl(f"http://{address}/")
    await box.sandbox.stop()

    def is_freed():
        now_fds, now_threads, now_tasks = holdings()
        return now_fds <= fds and now_threads <= threads and now_tasks <= tasks

    await until(is_freed)

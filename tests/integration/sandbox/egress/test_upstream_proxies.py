"""The sandbox's proxy behind a site's own HTTP or SOCKS proxy."""

import base64
import re
import socket

import pytest

from environments.network import dialer
from tests.support.origins import ORIGIN, join

CREDENTIALS = "me:p%40ss"
BASIC = base64.b64encode(b"me:p@ss").decode()


def http_proxy(origin, seen):
    """A proxy that knows one host. Its error pages quote the request, as Squid's do."""

    async def handle(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        method, target, _ = head.split(" ", 2)
        seen.append(f"{method} {target}")
        status = None
        if f"Proxy-Authorization: Basic {BASIC}\r\n" not in head:
            status = 407
        elif "files.test" not in target:
            status = 503
        elif target.endswith("/denied"):
            status = 403
        if status is not None:
            writer.write(f"HTTP/1.1 {status} No\r\nContent-Length: {len(head)}\r\n\r\n{head}".encode())
        elif method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await join(reader, writer, origin.port)
        else:
            await join(reader, writer, origin.port, head.replace("http://files.test", "", 1).encode())

    return handle


def socks_proxy(origin, seen):
    """A SOCKS5 proxy with a password, which knows one host."""

    async def handle(reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        await counted()
        writer.write(b"\x05\x02")
        await reader.readexactly(1)
        if (await counted(), await counted()) != (b"me", b"p@ss"):
            writer.write(b"\x01\x01")
            return
        writer.write(b"\x01\x00")
        by_name = (await reader.readexactly(4))[3] == 3
        host = (await counted()).decode() if by_name else socket.inet_ntoa(await reader.readexactly(4))
        seen.append(f"{host}:{int.from_bytes(await reader.readexactly(2))}")
        known = host in ("files.test", ORIGIN)
        writer.write(bytes([5, 0 if known else 4, 0, 1, 0, 0, 0, 0, 0, 0]))
        if known:
            await join(reader, writer, origin.port)

    return handle


async def test_a_port_that_only_a_proxy_reaches_does_not_excuse_the_other(make_box, origin, serve, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{CREDENTIALS}@{ORIGIN}:{await serve(http_proxy(origin, []))}")
    box = await make_box("files.test")
    assert "[000 502]" in await box.curl("http://files.test/")
    assert [outage.split()[0] for outage in box.egress.outages] == ["files.test:80"]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_http_proxy_is_followed_and_its_password_stays_outside(
    make_box, origin, serve, certificate, monkeypatch, scheme
):
    seen = []
    path, context = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    monkeypatch.setattr(dialer, "_tls_context", dialer._tls_context.__wrapped__)
    port = await serve(http_proxy(origin, seen), host=ORIGIN, port=0, ssl=context if scheme == "https" else None)
    for name in ("HTTP_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"{scheme}://{CREDENTIALS}@{ORIGIN}:{port}")
    box = await make_box("files.test", "down.test", "*.wild.test")
    assert await box.curl("http://files.test/a") == "<files.test/a> [000 200]"
    assert await box.curl("--proxytunnel", "http://files.test/b") == "<files.test/b> [200 200]"
    assert "[000 403]" in await box.curl("http://unlisted.test/")
    assert seen == ["GET http://files.test/a", "CONNECT files.test:80"]

    said = await box.curl("-i", "http://files.test/denied", "http://down.test/", "https://made-up.wild.test/")
    said += await box.curl("-i", "-X", "TRACE", "http://files.test/") + await box.run("env")
    assert re.findall(r"\[\d+ \d+\]", said) == ["[000 403]", "[000 502]", "[502 000]", "[000 405]"]
    assert BASIC not in said and CREDENTIALS not in said
    assert box.egress.outages == ["down.test:80 (the host's proxy answered 503)"]


@pytest.mark.parametrize(("scheme", "asked"), [("socks5h", "files.test:80"), ("socks5", f"{ORIGIN}:80")])
async def test_a_socks_proxy_is_followed(make_box, origin, serve, names, public, monkeypatch, scheme, asked):
    seen = []
    names["files.test"] = ORIGIN
    monkeypatch.setenv("all_proxy", f"{scheme}://{CREDENTIALS}@{ORIGIN}:{await serve(socks_proxy(origin, seen))}")
    box = await make_box("files.test", "down.test", "*.wild.test")
    assert await box.curl("http://files.test/a") == "<files.test/a> [000 200]"
    assert await box.curl("--proxytunnel", "http://files.test/b") == "<files.test/b> [200 200]"
    assert seen == [asked, asked]
    await box.curl("https://down.test/", "https://made-up.wild.test/")
    assert [outage.partition(":")[0] for outage in box.egress.outages] == ["down.test"]


@pytest.mark.parametrize("scheme", ["http", "socks5h"])
@pytest.mark.parametrize("fault", ["down", "password"])
async def test_a_broken_proxy_is_an_outage_even_under_a_wildcard(
    make_box, origin, serve, closed, monkeypatch, scheme, fault
):
    stand_in = http_proxy if scheme == "http" else socks_proxy
    port = closed.getsockname()[1] if fault == "down" else await serve(stand_in(origin, []))
    monkeypatch.setenv("all_proxy", f"{scheme}://me:wrong@{ORIGIN}:{port}")
    box = await make_box("*.test")
    said = await box.curl("http://files.test/", "https://files.test/")
    assert "[000 502]" in said and "[502 000]" in said
    assert [outage.split()[0] for outage in box.egress.outages] == ["files.test:80", "files.test:443"]
    assert "wrong" not in said + str(box.egress.outages)

"""Which hosts are listed, and which route and certificates the host's variables choose."""

import random

import pytest

from environments.network.hosts import is_listed, may_connect
from environments.network.routes import Routes, Target
from environments.network.trust import CERTIFICATE_VARIABLES, host_certificates, host_proxy_variables


def test_matching_agrees_with_a_comparison_of_labels():
    rng = random.Random(0)

    def labels():
        return rng.choices(["a", "b", "ab", "a-b"], k=rng.randint(1, 3))

    def spell(parts):
        return "".join(rng.choice([letter, letter.upper()]) for letter in ".".join(parts))

    matches = 0
    for _ in range(5000):
        host, port = labels(), rng.choice([80, 443, 8080, 22])
        entries, expected = [], False
        for _ in range(rng.randint(0, 4)):
            domain, wildcard, listed_port = labels(), rng.random() < 0.5, rng.choice([None, None, 443, 8080])
            entries.append(("*." if wildcard else "") + spell(domain) + (f":{listed_port}" if listed_port else ""))
            below = len(host) > len(domain) and host[-len(domain) :] == domain
            ports = [listed_port] if listed_port else [80, 443]
            expected |= (below if wildcard else host == domain) and port in ports
        assert is_listed(spell(host) + rng.choice(["", "."]), port, entries) == expected, (host, port, entries)
        matches += expected
    assert 100 < matches < 4900


@pytest.mark.parametrize(
    "host", ["", ".k.test", "a..k.test", "*.k.test", "a/b.k.test", "a@b.k.test", "\u212a.test", "k.test\n", "10.0.0.1"]
)
def test_a_malformed_name_or_an_address_matches_no_domain(host):
    assert not is_listed(host, 80, ["k.test", "*.k.test", "*.0.1"])


def test_only_its_own_entry_opens_a_local_or_metadata_address():
    local = ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "169.254.169.254", "fe80::1%eth0"]
    for address in (*local, "::ffff:169.254.169.254", "fd00:ec2::254"):
        assert not may_connect("files.test", address), address
    for address in ("10.1.2.3", "192.168.0.1", "192.0.2.1", "fd12::1"):
        assert may_connect("files.test", address), address
    assert may_connect("169.254.1.1", "169.254.1.1")
    assert may_connect("LOCALHOST", "::1")
    assert not may_connect("localhost", "169.254.1.1")
    assert not may_connect("2130706433", "127.0.0.1")


def test_certificate_variables_get_their_own_bundle_or_the_first(monkeypatch, tmp_path):
    assert host_certificates().files == host_certificates().variables("/certs") == {}
    for variable, name in {"REQUESTS_CA_BUNDLE": "site", "CURL_CA_BUNDLE": "site", "PIP_CERT": "pip"}.items():
        (tmp_path / name).write_text(name)
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
    found = host_certificates()
    copies = {f"/certs/{name}": path.read_text() for name, path in found.files.items()}
    assert len(copies) == 2
    contents = {variable: copies[path] for variable, path in found.variables("/certs").items()}
    assert contents == dict.fromkeys(CERTIFICATE_VARIABLES, "site") | {"PIP_CERT": "pip"}


def test_the_hosts_variables_choose_the_route(monkeypatch):
    assert host_proxy_variables() == {}
    monkeypatch.setenv("https_proxy", "secure:1")
    monkeypatch.setenv("HTTPS_PROXY", "ignored:1")
    monkeypatch.setenv("ALL_PROXY", "socks5h://rest")
    monkeypatch.setenv("NO_PROXY", ".site.test, other.test:8080,10.0.0.0/8")
    routes = Routes(host_proxy_variables())

    def route(host, port=443, tunnel=True):
        proxy = routes.proxy_for(Target(host=host, port=port, tunnel=tunnel))
        return proxy and (proxy.scheme, proxy.host, proxy.port)

    assert route("offsite.test") == route("other.test") == route("11.0.0.1") == ("http", "secure", 1)
    assert route("files.test", 80, tunnel=False) == ("socks5h", "rest", 1080)
    for direct in (["site.test"], ["a.site.test"], ["other.test", 8080], ["10.2.3.4"], ["localhost"], ["127.0.0.2"]):
        assert route(*direct) is None, direct

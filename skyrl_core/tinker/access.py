"""Who a request comes from. A tenant is a name, so its key can change and its checkpoints stay."""

import ipaddress
import os
import re
import secrets

from skyrl_core.errors import UserError
from skyrl_core.tinker.errors import RequestError

KEYS_VARIABLE = "SKYRL_CORE_API_KEYS"
LOCAL_TENANT = "local"
_ENTRY = re.compile(r"([\w.@-]{1,64})=(tml-[\w-]{16,})", re.ASCII)


def is_loopback_host(host: str) -> bool:
    """By its spelling alone: what another name resolves to can change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Access:
    def __init__(self, host: str) -> None:
        self._tenants: dict[bytes, str] = {}
        for number, entry in enumerate(os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split(), 1):
            if not (found := _ENTRY.fullmatch(entry)):
                raise UserError(
                    f"Entry {number} of {KEYS_VARIABLE} is not NAME=KEY, with a key of tml- and at least 16 letters, "
                    "digits, - or _"
                )
            if self._tenants.setdefault(found[2].encode(), found[1]) != found[1]:
                raise UserError(f"Entry {number} of {KEYS_VARIABLE} has another tenant's key")
        if not (self._tenants or is_loopback_host(host)):
            raise UserError(
                f"server.host={host} is not loopback, so it needs API keys. Set {KEYS_VARIABLE}=NAME=tml-KEY,..."
            )

    def tenant(self, key: str | None, asked_host: str) -> str:
        if not key:  # which also keeps out a browser's requests from other sites
            raise RequestError("The X-API-Key header is missing. Set TINKER_API_KEY.", 401)
        if not self._tenants:
            if not is_loopback_host(asked_host):  # a web page can point its own name at loopback
                raise RequestError(f"Without {KEYS_VARIABLE}, address the server as 127.0.0.1 or localhost", 403)
            return LOCAL_TENANT
        for known, name in self._tenants.items():
            if secrets.compare_digest(known, key.encode()):
                return name
        raise RequestError("The API key is not one of this server's", 401)

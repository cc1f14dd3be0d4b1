"""Takes secrets out of text that will be shared."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from skyrl_core.errors import UserError

_REMOVED = "<removed>"
_SECRET_NAME = re.compile(r"(key|token|secret|password|passwd|authorization)(_?\d+)?$", re.IGNORECASE)
# A shorter value would also match ordinary words.
_SHORTEST_SECRET = 8
_SHORTEST_IN_SETTINGS = 16
URL_WITH_PASSWORD = re.compile(r"://[^\s/@]*:[^\s/@$][^\s/@]*@")
# Each begins with a literal, which Python finds many times faster than one of several alternatives.
_WORD_START = {
    "hf_": r"[A-Za-z0-9]{30,}",
    "sk-": r"(?=[\w-]{0,40}\d)[\w-]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{36,}",
    "github_pat_": r"\w{40,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35}",
    "xox": r"[abprs]-[\w-]{20,}",
    "dtn_": r"[A-Za-z0-9]{32,}",
    "sb_secret_": r"[\w-]{20,}",
    "wandb_v1_": r"\w{40,}",
    "eyJ": r"[\w-]{8,1000}+\.eyJ[\w-]{8,}\.[\w-]{8,}",
}
_SHAPES = [
    *((re.compile(rf"{start}(?<![A-Za-z0-9]{start}){rest}"), _REMOVED) for start, rest in _WORD_START.items()),
    (re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[\w\s+/=\\:,]|-(?!----))+"), rf"\1{_REMOVED}"),
    (re.compile(r"(Bearer )[\w.~+/=-]{20,}"), rf"\1{_REMOVED}"),
    (re.compile(r"(://[^\s:/@]{1,100}:)[^\s/@]{1,200}@"), rf"\1{_REMOVED}@"),
]


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def holds_a_secret(name: str, value: Any) -> bool:
    """Of a setting. `${oc.env:...}` can have put an exported secret under any name."""
    if not isinstance(value, str):
        return False
    exported = (text for key, text in os.environ.items() if len(text) >= _SHORTEST_IN_SETTINGS and names_a_secret(key))
    shaped = URL_WITH_PASSWORD.search(value) or value.startswith("Bearer ")
    return names_a_secret(name) or bool(shaped) or any(secret in value for secret in exported)


def stored_hub_token() -> str:
    """That of `hf auth login`, or nothing. The Hub client's own `get_token` may ask a server for a fresh one."""
    from huggingface_hub.constants import HF_TOKEN_PATH

    try:
        return Path(HF_TOKEN_PATH).read_text().strip()
    except (OSError, UnicodeError):
        return ""


def keys_file() -> dict[str, str]:
    """The `[export ]NAME=value` lines of the file that the variable `KEYS` names."""
    if not (path := os.environ.get("KEYS")):
        return {}
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return {name: value for name, value in dotenv_values(stream=file).items() if value}
    except (OSError, UnicodeError) as error:
        raise UserError(f"KEYS={path} cannot be read: {error}") from None


class Redactor:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """It knows the values under secret-sounding names in `settings`, the environment and the `KEYS` file."""
        try:
            keys = keys_file()
        except UserError:  # registration, which needs the file, reports that
            keys = {}
        sources = [settings, os.environ, keys, {"token": stored_hub_token()}]
        self._known = sorted(set(_secrets(sources)), key=len, reverse=True)

    def without_known(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, _REMOVED)
        return text

    def without_any(self, text: str) -> str:
        """Also whatever is shaped like a well-known credential."""
        text = self.without_known(text)
        for shape, replacement in _SHAPES:
            text = shape.sub(replacement, text)
        return text


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string in JSON-like data, but not to its keys."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, name)
    elif isinstance(value, str) and names_a_secret(name) and len(value.strip()) >= _SHORTEST_SECRET:
        yield value.strip()

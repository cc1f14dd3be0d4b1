"""Stored formats' versions. A file from a later release may have any shape, and must not pass for a damaged one."""

from contextlib import suppress
from pathlib import Path

import msgspec

from skyrl_core.errors import UserError


class _Versioned(msgspec.Struct):
    format_version: int


def refuse_unknown_version(place: Path | str, version: object, newest: int) -> None:
    """None stands for a file that names no version, which is left for its reader to judge."""
    if version is not None and version not in range(1, newest + 1):
        raise UserError(f"{place} has format version {version}; this release reads {newest}")


def checked_json(place: Path | str, content: bytes, newest: int) -> bytes:
    with suppress(msgspec.DecodeError):
        refuse_unknown_version(place, msgspec.json.decode(content, type=_Versioned).format_version, newest)
    return content


def read_versioned_json(path: Path, newest: int) -> bytes:
    return checked_json(path, path.read_bytes(), newest)

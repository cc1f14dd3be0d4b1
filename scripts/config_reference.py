"""Writes docs/config-reference.md from the schema."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from skyrl_core.config.schema import Config
from skyrl_core.config.support import NEVER_ACT, SUPPORTED_VALUES

PAGE = Path(__file__).parents[1] / "docs/config-reference.md"
HEAD = """\
# Config reference

`scripts/config_reference.py` writes this page from the schema. The defaults are the production ones; the quickstart's
are in `configs/recipe/quickstart.yaml`. [configuration.md](configuration.md) says how to set them.

| Key | Default | Meaning |
|---|---|---|
"""


def _rows(section: BaseModel, prefix: str = "") -> Iterator[str]:
    for name, value in section:
        key = prefix + name
        if isinstance(value, BaseModel):
            yield from _rows(value, f"{key}.")
            continue
        notes = [type(section).model_fields[name].description]
        if key in SUPPORTED_VALUES:
            notes.append(f"Supported: {', '.join(f'`{json.dumps(allowed)}`' for allowed in SUPPORTED_VALUES[key])}.")
        notes += [
            f"No effect: {why}." for why, keys in NEVER_ACT.items() if any(f"{key}.".startswith(f"{k}.") for k in keys)
        ]
        if not any(notes):
            raise ValueError(f"{key} is neither explained, restricted nor declared to have no effect")
        yield f"| `{key}` | `{json.dumps(value)}` | {' '.join(filter(None, notes))} |\n"


def render() -> str:
    return HEAD + "".join(_rows(Config()))


if __name__ == "__main__":
    PAGE.write_text(render())

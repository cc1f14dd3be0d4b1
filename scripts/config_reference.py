"""Writes docs/config-reference.md from the schema."""

import json
from pathlib import Path

from skyrl_core.config.declarations import Setting, settings_of
from skyrl_core.config.differences import DIFFERENCES
from skyrl_core.config.markers import NeverUsed, OnlyValue, RefusedIf, Unsupported, UnusedIf
from skyrl_core.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs/config-reference.md"
HEAD = """\
# Config reference

`scripts/config_reference.py` writes this page from the schema. The defaults are the production ones; the quickstart's
are in `configs/recipe/quickstart.yaml`. [configuration.md](configuration.md#configuration) says how to set them.

A key has no effect when any condition in the last column holds, and a run that sets it then says so at its start.
A subclass counts as the nearest shipped environment that it derives from. A class that derives from none may read
any environment's keys.

| Key | Default | Meaning | No effect when |
|---|---|---|---|
"""
DIFFERENCES_HEAD = """
## Differences from the original stack

"There" is the SkyRL fork that OpenThoughts-Agent's recipes were written for. `skyrl-core check` lists the rows that
concern a config.

| | There | Here |
|---|---|---|
"""


def meaning(setting: Setting) -> str:
    """Returns the field's description on one line, and a sentence for each value that it refuses or ignores."""
    sentences = [" ".join(setting.description.split())] if setting.description else []
    for only in setting.markers(OnlyValue):
        sentences.append(f"The only supported value is `{json.dumps(only.value)}`.")
    for refusal in setting.markers(RefusedIf):
        sentences.append(f"They are refused when {refusal.when or refusal.reason}.")
    if lacking := setting.markers(Unsupported):
        sentences.append(f"Any value but the default is refused, because there is no support for {lacking[0].feature}.")
    elif never := setting.markers(NeverUsed):
        sentences.append(f"This key is accepted for SkyRL's recipes and has no effect, because {never[0].reason}.")
    if not sentences:
        raise ValueError(f"{setting.key} is neither explained, restricted nor declared to have no effect")
    return " ".join(sentences)


def _conditions(setting: Setting) -> str:
    if not setting.description:  # the key never acts, and its meaning says so
        return ""
    conditions = (condition.when or condition.reason for condition in setting.markers(UnusedIf))
    return "; ".join(dict.fromkeys(conditions))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def render() -> str:
    """Returns the whole page."""
    keys = [
        _row(f"`{setting.key}`", f"`{json.dumps(setting.value)}`", meaning(setting), _conditions(setting))
        for setting in settings_of(Config())
    ]
    differences = [_row(difference.topic, difference.there, difference.here) for difference in DIFFERENCES]
    return "".join([HEAD, *keys, DIFFERENCES_HEAD, *differences])


if __name__ == "__main__":
    PAGE.write_text(render())

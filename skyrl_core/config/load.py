"""From a command line to a checked `Config`: defaults, then the recipe, then the overrides."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from skyrl_core.config.schema import Config, leaves
from skyrl_core.config.support import problems
from skyrl_core.errors import UserError

_SCHEMA_GROUPS = ("trainer", "generator", "data", "terminal_bench_config")
# In the order in which they apply. Neither is in the defaults list.
_ADDED_GROUPS = ("terminal_bench_config", "recipe")


def load_config(arguments: Sequence[str]) -> Config:
    try:
        config = Config.model_validate(_compose(arguments))
    except ValidationError as error:
        raise UserError("\n".join(_explain(detail) for detail in error.errors())) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"{error}{cause}".split("Config search path")[0].strip()) from None
    if found := problems(config):
        raise UserError("\n".join(found))
    return config


def _compose(arguments: Sequence[str]) -> Any:
    defaults = Config().model_dump()
    for group in _SCHEMA_GROUPS:
        ConfigStore.instance().store(group=group, name="schema", node=defaults.pop(group))
    ConfigStore.instance().store(name="schema", node=defaults)
    with initialize_config_module("configs", version_base="1.3"):
        return OmegaConf.to_container(compose("main", _hydra_overrides(arguments)), resolve=True)


def _hydra_overrides(arguments: Sequence[str]) -> list[str]:
    """The schema decides which keys exist, so `key=`, `+key=` and `++key=` all mean the same."""
    added: dict[str, str] = {}
    rest = []
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if key.startswith("~"):
            rest.append(argument)
        elif not equals:
            raise UserError(f"Expected KEY=VALUE, but got {argument!r}")
        elif key in _ADDED_GROUPS:
            added[key] = value
        elif key in _SCHEMA_GROUPS:
            rest.append(f"{key}={value}")
        else:
            rest.append(f"++{key}={_quoted_if_needed(key, value)}")
    added = added or {"recipe": "quickstart"}
    return [f"+{group}={added[group]}" for group in _ADDED_GROUPS if group in added] + rest


def _quoted_if_needed(key: str, value: str) -> str:
    """Hydra's grammar refuses unquoted text such as `données/run (2)`, and reads a run named `7` as a number."""
    if not value or value == "null" or value[0] in "'\"{" or "${" in value:
        return value
    if value[0] == "[":
        try:
            OverridesParser.create().parse_override(f"key={value}")
        except HydraException:
            if value[-1] != "]" or set(value) & set("'\""):
                raise UserError(f"{key}={value} is not a list such as [a,b]") from None
            return f"[{','.join(_quote(item.strip()) for item in value[1:-1].split(','))}]"
        return value
    return _quote(value) if _is_text(key) else value


def _quote(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _is_text(key: str) -> bool:
    annotation: Any = Config
    for name in key.split("."):
        field = getattr(annotation, "model_fields", {}).get(name)
        annotation = field and field.annotation
    return annotation in (str, str | None) or key == "trainer.run_name"


def _explain(detail: Mapping[str, Any]) -> str:
    key, value = ".".join(map(str, detail["loc"])), detail["input"]
    if detail["type"] != "extra_forbidden":
        return f"{key}={value!r}: {detail['msg']}"
    while isinstance(value, dict) and value:  # a misspelt section: name the whole key that was typed
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    known = list(leaves(Config()))
    misplaced = [candidate for candidate in known if candidate.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0 if misplaced else 0.6)
    return f"Unknown key {key}." + (f" Did you mean {nearest[0]}?" if nearest else "")

"""Reads a SkyRL-style recipe file as it stands."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError

_MOST_BYTES = 2**20
_MOST_NODES = 20_000
_GROUPS = {"terminal_bench_config": "terminal_bench"}
_ENTRYPOINTS = ("examples.terminal_bench.entrypoints.main_tbench", "entrypoints.main")


@dataclass(frozen=True)
class RecipeFile:
    name: str
    values: dict[str, Any]
    """Under the schema's names."""
    keys: list[str]
    problems: list[str]

    def locate(self, message: str) -> str:
        """Names the file, and spells keys as it does."""
        return f"{self.name}: {message.replace('terminal_bench_config.', 'terminal_bench.')}"


def read_recipe_file(name: str) -> RecipeFile:
    name = name[1:-1] if name[:1] in ("'", '"') and name.endswith(name[0]) else name
    values, problems = read_yaml(name, "rl_config", "a recipe: it has no sections such as trainer:"), []
    entrypoint, groups = values.pop("entrypoint", None), values.pop("config_groups", None)
    if entrypoint not in (None, *_ENTRYPOINTS):
        problems.append(f"{name}: entrypoint={entrypoint} is not supported; use {' or '.join(_ENTRYPOINTS)}")
    if groups not in (None, {}, _GROUPS):
        problems.append(f"{name}: config_groups={groups} is not supported; the only group is {_GROUPS}")
    if "terminal_bench" in values:
        if "terminal_bench_config" in values:
            raise UserError(f"{name}: terminal_bench and terminal_bench_config are the same section; keep one")
        values["terminal_bench_config"] = values.pop("terminal_bench")
    keys = list(_dotted_keys(values))
    return RecipeFile(name, _for_merging(values, Config(), name, ""), keys, problems)


def read_yaml(name: str, option: str, expected: str) -> dict[str, Any]:
    """A mapping, from a file that a person saved and named in `option`."""
    try:
        with user_path(name).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise UserError(f"{name} is larger than the limit of 1 MiB")
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{name} is not {expected}")
        _check_keys(root, name)
        text = text.replace("${terminal_bench.", "${terminal_bench_config.")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))  # unlike PyYAML, it reads 8e-6 as a number
    except OSError as error:
        raise UserError(f"{option}={name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{name}, line {line}: {error.problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{name}: {' '.join(str(error).split())}") from None
    return values


def _check_keys(root: yaml.Node, name: str) -> None:
    pending = [("", root)]
    for prefix, node in pending:
        if len(pending) > _MOST_NODES:
            raise UserError(f"{name} has more than {_MOST_NODES} values, counting those that its aliases repeat")
        if isinstance(node, yaml.SequenceNode):
            pending += [(prefix, item) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                dotted, line = f"{prefix}{key.value}", key.start_mark.line + 1
                if dotted in lines:
                    raise UserError(f"{name}: {dotted} is given twice, on lines {lines[dotted]} and {line}")
                lines[dotted] = line
                pending.append((f"{dotted}.", value))


def _dotted_keys(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        yield from _dotted_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [f"{prefix}{key}"]


def _for_merging(values: dict[str, Any], defaults: BaseModel, name: str, prefix: str) -> dict[str, Any]:
    """A null means the default, as in the recipes' own launcher. Unknown keys stay, for the schema to refuse."""
    kept = {}
    for key, value in values.items():
        default = getattr(defaults, key) if key in type(defaults).model_fields else None
        if value is None and default is not None:
            continue
        # Hydra would fail on these without naming the key.
        if isinstance(value, list) and isinstance(default, BaseModel | dict):
            raise UserError(f"{name}: {prefix}{key} needs keys below it, and not a list")
        if isinstance(value, dict) and isinstance(default, list):
            raise UserError(f"{name}: {prefix}{key} needs a list, and not keys")
        if isinstance(value, dict) and isinstance(default, BaseModel):
            value = _for_merging(value, default, name, f"{prefix}{_GROUPS.get(key, key)}.")
        kept[key] = value
    return kept

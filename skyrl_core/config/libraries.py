"""Names that installed libraries define, read from their source, because importing them takes many seconds."""

import ast
import builtins
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# A package, and its files that can define an error which ends a trial.
_ERROR_SOURCES = {
    "harbor": "**/*.py",
    "daytona": "**/*errors.py",
    "litellm": "exceptions.py",
    "openai": "_exceptions.py",
    "httpx": "_exceptions.py",
    "aiohttp": "client_exceptions.py",
    "e2b": "exceptions.py",
    "modal": "exception.py",
    "asyncio": "exceptions.py",
    "json": "decoder.py",
    "skyrl_core": "errors.py",
    "environments": "**/*.py",
}


def _files(package: str, pattern: str) -> list[Path]:
    spec = find_spec(package) if package.isidentifier() else None
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec.has_location and spec.origin else []
    return [path for folder in spec.submodule_search_locations for path in Path(folder).glob(pattern)]


def _class_bodies(package: str, file: str, names: set[str]) -> list[ast.stmt]:
    (path,) = _files(package, file)
    classes = (node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef))
    return [statement for node in classes if node.name in names for statement in node.body]


def _enum_values(file: str, name: str) -> list[str]:
    members = (s.value for s in _class_bodies("harbor", file, {name}) if isinstance(s, ast.Assign))
    return [str(member.value) for member in members if isinstance(member, ast.Constant)]


@cache
def harbor_agents() -> list[str]:
    return _enum_values("models/agent/name.py", "AgentName")


@cache
def harbor_sandboxes() -> list[str]:
    return _enum_values("models/environment_type.py", "EnvironmentType")


@cache
def vllm_arguments() -> list[str]:
    body = _class_bodies("vllm", "engine/arg_utils.py", {"EngineArgs", "AsyncEngineArgs"})
    return [ast.unparse(statement.target) for statement in body if isinstance(statement, ast.AnnAssign)]


@cache
def _classes_in(package: str, pattern: str) -> set[str]:
    sources = (path.read_bytes() for path in _files(package, pattern))
    return {name.decode() for source in sources for name in re.findall(rb"\bclass (\w+)\(", source)}


def class_names(import_paths: Iterable[str]) -> set[str]:
    """Of Python, the libraries behind a trial, and the packages that these `module:Class` paths lie in."""
    own = {re.split("[.:]", path)[0]: "**/*.py" for path in import_paths}
    return set(dir(builtins)).union(*(_classes_in(*source) for source in (_ERROR_SOURCES | own).items()))

"""What a cluster is like. docs/scaling.md#slurm-and-kubernetes explains the keys."""

import difflib
import ipaddress
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

import configs
from skyrl_core.config.base import user_path
from skyrl_core.config.yaml_file import Scalars, parse_yaml, read_yaml
from skyrl_core.errors import UserError
from skyrl_core.redaction import URL_WITH_PASSWORD, names_a_secret

SHIPPED = Path(configs.__file__).parent / "cluster"
# What stands in a script or a command line unquoted.
Word = Annotated[str, Field(pattern=r"^\w[\w.,:@/+-]*$")]
Directive = Annotated[str, Field(pattern=r"^--[a-z][^\n\r]*$")]
Gibibytes = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_MAX_EXPLAINED = 30


def seconds_of(limit: str) -> int:
    """Converts a time limit to seconds, reading it as SLURM does."""
    if not (found := _TIME.fullmatch(limit)):
        raise ValueError("write MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class _Section(BaseModel):
    """A part of a profile, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


class Proxy(_Section):
    """The SSH tunnel through which nodes without internet make HTTPS requests, and the hosts that bypass it."""

    ssh_host: Word | None = None
    ssh_options: list[str] = []
    bypass: list[str] = ["localhost", "127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"]

    @field_validator("bypass")
    @classmethod
    def _normalize_bypass(cls, entries: list[str]) -> list[str]:
        return [str(ipaddress.ip_network(entry)) if "/" in entry else entry.lower().lstrip(".") for entry in entries]


class Apptainer(_Section):
    """The container in which Ray and the driver run on each node."""

    image: str
    options: list[str] = ["--nv"]
    python: str = "python"


class _Profile(_Section):
    """The keys that every scheduler's profile has."""

    gpus_per_node: NonNegativeInt | None = None
    gpu_memory_gb: Gibibytes | None = None
    host_memory_gb: Gibibytes | None = None
    cpus_per_node: PositiveInt | None = None
    time_limit: str | None = None
    join_sec: PositiveInt = 600
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = {}

    @field_validator("time_limit")
    @classmethod
    def _check_time_limit(cls, limit: str | None) -> str | None:
        if limit is not None and seconds_of(limit) < 60:
            raise ValueError("it must be a minute or more")
        return limit

    @field_validator("environment")
    @classmethod
    def _no_secrets(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if (names_a_secret(name) and not value.startswith("$")) or URL_WITH_PASSWORD.search(value):
                raise ValueError(f"{name} would be written to the run folder. Export it, or put it in a Secret")
        return variables


class Slurm(_Profile):
    """The profile of a SLURM cluster: what to ask sbatch for, and how to set up each node."""

    scheduler: Literal["slurm"] = "slurm"
    account: Word | None = None
    partition: Word | None = None
    qos: Word | None = None
    gpu_directive: Directive | None = "--gres=gpu:{gpus}"
    memory: Annotated[str, Field(pattern=r"^(auto|\d+[KMGT]?)$")] | None = "auto"
    directives: list[Directive] = []
    checkpoint_before_sec: Annotated[int, Field(gt=0, le=65535)] | None = None
    modules: list[Word] = []
    network_interface: Word | None = None
    offline: bool = False
    proxy: Proxy | None = None
    apptainer: Apptainer | None = None


class Kubernetes(_Profile):
    """The profile of a cluster with KubeRay: the image, the shared volume and the pods' resources."""

    scheduler: Literal["kubernetes"]
    context: str | None = None
    namespace: Word | None = None
    image: Word
    build: bool = True
    include: list[str] = []
    platform: Word = "linux/amd64"
    volume_claim: Word
    mount_path: Annotated[str, Field(pattern=r"^/\w[\w./-]*$")] = "/shared"
    secrets: list[Word] = []
    gpu_resource: Word = "nvidia.com/gpu"
    memory: Annotated[str, Field(pattern=r"^\d+[MGT]i?$")] | None = None
    pod: dict[str, Any] = {}

    @field_validator("environment")
    @classmethod
    def _no_references(cls, variables: dict[str, str]) -> dict[str, str]:
        if names := [name for name, value in variables.items() if re.search(r"\$[\w{]", value)]:
            raise ValueError(f"pods do not expand the $NAME in {names[0]}. Give its value, or put it in a Secret")
        return variables

    @field_validator("pod")
    @classmethod
    def _no_reserved_keys(cls, pod: dict[str, Any]) -> dict[str, Any]:
        if taken := pod.keys() & {"containers", "volumes", "restartPolicy"}:
            raise ValueError(f"the launcher sets {' and '.join(sorted(taken))} itself")
        return pod


def host_memory_gb(profile: Slurm | Kubernetes) -> float | None:
    """Returns the GiB that a job has on each node: the least of the node's own and of what the profile asks for."""
    sizes = [profile.host_memory_gb]
    if asked := re.fullmatch(r"(\d+)([KMGT]?)(i?)", profile.memory or ""):
        base = 1024 if asked[3] or profile.scheduler == "slurm" else 1000
        sizes.append(int(asked[1]) * base ** " KMGT".index(asked[2] or "M") / 2**30)
    return min(filter(None, sizes), default=None)  # to SLURM, 0 means all


def load_profile(name: str, overrides: Sequence[str] = ()) -> Slurm | Kubernetes:
    """Loads a shipped profile or a file, and validates it.

    `NAME.local.yaml` from beside it and from the working directory, and then the `KEY=VALUE` overrides, are laid over
    it in that order.
    """
    is_file = "/" in name or name.endswith((".yaml", ".yml"))
    path = user_path(name) if is_file else SHIPPED / f"{name}.yaml"
    if not is_file and not path.exists():
        names = sorted(file.stem for file in SHIPPED.glob("*.yaml") if not file.stem.endswith(".local"))
        raise UserError(f"--cluster {name} is not a YAML file, nor one of {', '.join(names)}")
    overlays = [folder / f"{path.stem}.local.yaml" for folder in dict.fromkeys([path.parent, Path.cwd()])]
    files = [path, *filter(Path.exists, overlays)]
    values: dict[str, Any] = {}
    for file in files:
        values = _deep_merge(
            values, read_yaml(str(file), "--cluster", "a cluster profile: it has no keys", _scalars_of)
        )
    for override in overrides:
        values = _deep_merge(values, _parse_override(override))
    kind = Kubernetes if values.get("scheduler") == "kubernetes" else Slurm
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = [f"  {_explain(detail, kind)}" for detail in error.errors()[:_MAX_EXPLAINED]]
        raise UserError("\n".join([f"The cluster profile ({', '.join(map(str, files))}):", *lines])) from None


def _scalars_of(key: str) -> Scalars:
    """Says how the scalars under a top-level key are parsed.

    The profile's own keys have types, so `0123` reaches them as typed. `pod` is read as kubectl would read it.
    """
    return "yaml" if key == "pod" else "text"


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, value = override.partition("=")
    if not equals:
        raise UserError(f"Expected KEY=VALUE, but got 'cluster.{override}'")
    nested: Any = value
    if value == "null" or value.startswith(("[", "{")):
        scalars = _scalars_of(key.partition(".")[0])
        try:
            nested = parse_yaml(value, "the value", lambda _: scalars)
        except UserError as error:
            raise UserError(
                f"cluster.{override} is not a list such as [a,b] or a mapping such as {{a: b}} ({error})"
            ) from None
    for name in reversed(key.split(".")):
        nested = {name: nested}
    return nested


def _deep_merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _deep_merge(old.get(key), value) for key, value in new.items()}


def _explain(detail: Mapping[str, Any], kind: type[BaseModel]) -> str:
    """Words one validation error. It never quotes the value, which may be a secret."""
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] != "extra_forbidden":
        return f"{key}: {detail['msg'].removeprefix('Value error, ')}"
    known = [*kind.model_fields, *(f"{p.__name__.lower()}.{k}" for p in (Proxy, Apptainer) for k in p.model_fields)]
    nearest = difflib.get_close_matches(key, known, n=1)
    return f"Unknown key {key}." + (f" Did you mean {nearest[0]}?" if nearest else "")

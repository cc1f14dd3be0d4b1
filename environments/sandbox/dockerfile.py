"""The part of a task's Dockerfile that needs no image. Everything else is refused. Does not import Harbor."""

import json
import posixpath
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from environments.sandbox.errors import SandboxError
from environments.sandbox.layout import BASE_ENV, DIRECTORIES, READ_ONLY, WRITABLE_MOUNTS
from environments.sandbox.transfer import Copy

DEFAULT_WORKDIR = "/app"
ROOT_USERS = ("root", "0", "root:root", "0:0")
# Harbor replaces CMD on every environment.
_IGNORED = {"CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"}
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_BARE_SYSTEMS = {"debian", "ubuntu", "alpine", "busybox", "fedora", "rockylinux", "almalinux", "scratch"}
# A command that fetches something, with no `||` after it to go on without.
_DOWNLOAD = re.compile(
    r"^(?:[^#\n]*(?:&&|;|\|\|))?[ \t]*(?:sudo +|\w+=\S* +)*(?:\S*/)?"
    r"(?:(?:apt(?:-get)?|dnf|yum|npm|(?:uv |python[\d.]* -m )?pip3?)(?: +-\S+)* +install"
    r"|apk add|uvx|uv (?:add|sync|run +--with)|(?:curl|wget|git clone) .*https://)\b(?!.*\|\|).*",
    re.MULTILINE,
)
_MISSING_TOOL = re.compile(
    r"^/tests/test\.sh: line \d+: (python3?|pytest|pip3?|uvx?|node|np[mx]|go|cargo|java|mvn|make|gcc|jq|bc|curl): "
    r"command not found|^\S+: No module named (pytest)$",
    re.MULTILINE,
)
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|[^\s"'\\])+""")
_VARIABLE = r"\$(?P<plain>\w+)|\$\{(?P<braced>[^}]*)\}"
_UNQUOTED = re.compile(rf"""\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|{_VARIABLE}""")
_QUOTED = re.compile(rf"""\\(?P<escaped>["$\\])|{_VARIABLE}""")


@dataclass
class Setup:
    """What a sandbox needs before the agent starts."""

    workdir: str = DEFAULT_WORKDIR
    env: dict[str, str] = field(default_factory=lambda: dict(BASE_ENV))
    copies: list[Copy] = field(default_factory=list)


def unsupported_reason(environment_dir: Path) -> str | None:
    """Why the sandbox cannot run the task that owns this `environment/` directory, or None if it can."""
    try:
        _check_task_file(environment_dir.parent / "task.toml")
        read_setup(environment_dir)
        _check_verifiers(environment_dir.parent)
    except SandboxError as error:
        return str(error)
    return None


def missing_test_tool(test_output: str) -> str | None:
    """A tool that the tests wanted and the host lacks. The system is read-only, so no agent can have removed it."""
    names = {match[1] or match[2] for match in _MISSING_TOOL.finditer(test_output)}
    return next((name for name in sorted(names) if not shutil.which(name, path=BASE_ENV["PATH"])), None)


def refusal(reason: str) -> SandboxError:
    return SandboxError(
        f"The bubblewrap sandbox cannot run this task: {reason}. "
        "Set terminal_bench_config.harbor.environment_type= to docker, podman, apptainer or daytona."
    )


def read_setup(environment_dir: Path) -> Setup:
    for name in _COMPOSE_FILES:
        if (environment_dir / name).exists():
            raise refusal(f"{name} needs a container engine")
    dockerfile = environment_dir / "Dockerfile"
    if not dockerfile.exists():
        if any(environment_dir.glob("[!.]*")):
            raise refusal("environment/ holds files, but no Dockerfile that says where they go")
        return Setup()
    builder = _Builder(environment_dir.resolve())
    where = "Dockerfile"
    try:
        for number, instruction, argument in _instructions(dockerfile.read_text(encoding="utf-8-sig")):
            where = f"Dockerfile line {number}"
            builder.apply(instruction, argument)
    except (ValueError, OSError) as error:
        raise refusal(f"{where}: {error}") from error
    return builder.setup


def _check_task_file(path: Path) -> None:
    try:
        task = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return  # Harbor reports these
    for key in ("docker_image", "gpus"):
        if task.get("environment", {}).get(key):
            raise refusal(f"task.toml sets {key}")
    for section in ("environment", "agent", "verifier"):
        if task.get(section, {}).get("network_mode") == "allowlist":
            raise refusal("task.toml has a network allow-list, and there is no network")
        if str(task.get(section, {}).get("user", "root")) not in ROOT_USERS:
            raise refusal(f"task.toml sets {section}.user, and root is the only user")


def _check_image(argument: str) -> None:
    """The programs are the host's. That can stand in for a bare system, but not for an image that brings its own."""
    image = next((word for word in argument.split() if not word.startswith("--")), "")
    name = re.split("[:@]", image.rpartition("/")[2])[0]
    if name not in _BARE_SYSTEMS and not shutil.which(name, path=BASE_ENV["PATH"]):
        raise ValueError(f"FROM {image} brings programs that the host lacks; if the task needs none, write FROM debian")


def _check_verifiers(task_dir: Path) -> None:
    for script in [*task_dir.glob("tests/test.sh"), *task_dir.glob("steps/*/tests/test.sh")]:
        if download := _DOWNLOAD.search(script.read_text(errors="replace").replace("\\\n", " ")):
            command = download[0].strip()[:80]
            raise refusal(f"{script.relative_to(task_dir)} runs `{command}`, and without a network would score 0")


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    if re.search(r"^#\s*escape\s*=\s*`", text, re.MULTILINE | re.IGNORECASE):
        raise ValueError("the escape directive is not supported")
    lines = [(n, line.rstrip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()[:1] not in ("", "#")]
    pending, first = "", 0
    for number, line in [*lines, (0, "")]:  # the empty line ends a dangling continuation
        first = first if pending else number
        pending += line.removesuffix("\\")
        if not line.endswith("\\") and pending.strip():
            instruction, *argument = pending.split(None, 1)
            yield first, instruction.upper(), "".join(argument).strip()
            pending = ""


class _Builder:
    def __init__(self, context: Path) -> None:
        self.setup = Setup()
        self._context = context
        self._cwd = "/"  # as in Docker, relative paths start here until there is a WORKDIR
        self._args: dict[str, str] = {}
        self._directories = {"/var", DEFAULT_WORKDIR, *DIRECTORIES, *WRITABLE_MOUNTS}
        self._has_stage = False

    def apply(self, instruction: str, argument: str) -> None:
        if not argument:
            raise ValueError(f"{instruction} has no argument")
        if instruction == "FROM":
            if self._has_stage:
                raise ValueError("a second FROM needs an image build")
            self._has_stage = True
            _check_image(self._expand(argument))
        elif instruction == "WORKDIR":
            self._cwd = self.setup.workdir = self._target(self._expand(argument))
            self._add(Copy(None, self._cwd))
        elif instruction == "ENV":
            name, *rest = argument.split(None, 1)
            old_form = "=" not in name and rest
            self.setup.env.update({name: self._expand(rest[0])} if old_form else self._pairs(argument))
        elif instruction == "ARG":
            self._args.update(self._pairs(argument) if "=" in argument else {})
        elif instruction == "COPY":
            self._copy(argument)
        elif instruction == "USER":
            if argument not in ROOT_USERS:
                raise ValueError(f"USER {argument}: root is the only user")
        elif instruction not in _IGNORED:
            raise ValueError(f"{instruction} needs an image build")

    def _copy(self, argument: str) -> None:
        mode = None
        while argument.startswith("--"):
            flag, argument = re.split(r"\s+|$", argument, maxsplit=1)
            name, _, value = flag.partition("=")
            if name == "--chmod" and re.fullmatch("[0-7]{3,4}", value):
                mode = int(value, 8)
            elif name != "--link" and not (name == "--chown" and value in ROOT_USERS):
                raise ValueError(f"COPY {flag} is not supported")
        if argument.startswith("<<"):
            raise ValueError("COPY from a here-document is not supported")
        if (self._context / ".dockerignore").exists():
            raise ValueError("COPY with a .dockerignore is not supported")
        words = self._paths(argument)
        if len(words) < 2:
            raise ValueError("COPY needs a source and a destination")
        sources = [source for pattern in words[:-1] for source in self._sources(pattern)]
        target = self._target(words[-1])
        into_directory = words[-1].endswith(("/", "/.")) or target in self._directories
        if len(sources) > 1 and not into_directory:
            raise ValueError("COPY of several sources needs a destination that ends in /")
        for source in sources:
            keeps_name = into_directory and not source.is_dir()
            self._add(Copy(source, self._target(posixpath.join(target, source.name)) if keeps_name else target, mode))

    def _paths(self, argument: str) -> list[str]:
        with suppress(json.JSONDecodeError):
            if isinstance(words := json.loads(argument), list):
                return [self._expand(str(word), _QUOTED) for word in words]
        return self._words(argument)

    def _sources(self, pattern: str) -> list[Path]:
        pattern = posixpath.normpath(pattern.lstrip("/"))
        literal = self._context / pattern
        sources = [literal] if literal.exists() else sorted(self._context.glob(pattern))
        if not sources or not all(source.exists() for source in sources):
            raise ValueError(f"COPY source {pattern} does not exist")
        if not all(source.resolve().is_relative_to(self._context) for source in sources):
            raise ValueError(f"COPY source {pattern} is outside the environment directory")
        return sources

    def _add(self, copy: Copy) -> None:
        """Record a copy and the directories it makes, since a later COPY of a file onto one goes into it."""
        target = PurePosixPath(copy.target)
        self._directories.update(map(str, target.parents))
        if copy.source is None:
            self._directories.add(copy.target)
        else:
            for directory, _, _ in copy.source.resolve().walk():
                self._directories.add(self._target(str(target / directory.relative_to(copy.source.resolve()))))
        self.setup.copies.append(copy)

    def _target(self, path: str) -> str:
        target = "/" + posixpath.normpath(posixpath.join(self._cwd, path)).lstrip("/")
        if any(PurePosixPath(target).is_relative_to(directory) for directory in READ_ONLY):
            raise ValueError(f"{target} is in a read-only system directory")
        return target

    def _pairs(self, argument: str) -> dict[str, str]:
        pairs = [word.partition("=") for word in self._words(argument)]
        if not all(name and equals for name, equals, _ in pairs):
            raise ValueError(f"expected NAME=VALUE in {argument}")
        return {name: value for name, _, value in pairs}

    def _words(self, argument: str) -> list[str]:
        if _WORD.sub("", argument).strip():
            raise ValueError(f"unclosed quote in {argument}")
        return [self._expand(word) for word in _WORD.findall(argument)]

    def _expand(self, text: str, syntax: re.Pattern[str] = _UNQUOTED) -> str:
        """Remove quotes and substitute variables. The host's own variables are never consulted."""

        def replace(match: re.Match[str]) -> str:
            content = match[str(match.lastgroup)]
            if match.lastgroup == "double":
                return self._expand(content, _QUOTED)
            if match.lastgroup in ("escaped", "single"):
                return content
            parts = re.fullmatch(r"(\w+)(?::([-+])([^{]*))?", content)
            if parts is None:
                raise ValueError(f"the substitution {match[0]} is not supported")
            value = {**self._args, **self.setup.env}.get(parts[1], "")
            if parts[2] == ("+" if value else "-"):
                return self._expand(parts[3], syntax)
            return value

        return syntax.sub(replace, text)

"""Harbor's environment interface over a bubblewrap sandbox."""

import asyncio
import posixpath
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.models.task.config import NetworkPolicy

from environments.sandbox import transfer
from environments.sandbox.dockerfile import ROOT_USERS, Setup, read_setup, refusal
from environments.sandbox.errors import SandboxError, SandboxKilledError
from environments.sandbox.layout import SMALL_MOUNT_MB, TESTS_DIR, VERIFIER_DIR, Limits
from environments.sandbox.runtime import Sandbox
from environments.sandbox.transfer import Copy

# Harbor has no hook for the end of the agent's turn. This is its verifier's first command, and if what the agent
# left behind could make it fail, a model could turn a bad episode into an infrastructure error.
_VERIFIER_OPENING = f"rm -f -- {VERIFIER_DIR}/reward.txt {VERIFIER_DIR}/reward.json"
_LIMIT_KWARGS = ("max_processes", "max_files", "max_output_bytes", "max_download_mb")


class BubblewrapEnvironment(BaseEnvironment):
    """The host's programs, read-only, over private file systems in memory, with no network."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        limits = {name: kwargs.pop(name) for name in _LIMIT_KWARGS if name in kwargs}
        super().__init__(*args, **kwargs)
        sizes = {"memory_mb": self._effective_memory_mb, "storage_mb": self._effective_storage_mb}
        self._limits = Limits(**limits, **{name: size for name, size in sizes.items() if size is not None})
        self._sandbox = Sandbox(self._limits)
        self._setup = Setup()
        self._sealed = False  # no command has run since the agent's leftovers were removed
        self._verifying = False

    @staticmethod
    def type() -> str:
        return "bubblewrap"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        """There is no network under any policy."""

    def _validate_definition(self) -> None:
        """Left to `start`, which can read files off the event loop and whose errors reach the trial's result."""

    async def start(self, force_build: bool = False) -> None:
        if self.task_env_config.docker_image:
            raise refusal("task.toml sets docker_image")
        if self._host_mounts:
            raise refusal("host directories cannot be mounted")
        self._setup = await asyncio.to_thread(read_setup, self.environment_dir)
        self._setup.workdir = self._absolute(self.task_env_config.workdir or ".")
        await self._sandbox.stop()
        self._sandbox = Sandbox(self._limits)
        try:
            await self._sandbox.start()
            await transfer.upload(self._sandbox, [Copy(None, self._setup.workdir), *self._setup.copies])
        except BaseException as error:
            await self._sandbox.stop()
            if isinstance(error, OSError | SandboxKilledError):  # no command has run that could be to blame
                raise SandboxError(f"Cannot set up the task's files: {error}") from error
            raise

    async def stop(self, delete: bool = True) -> None:
        await self._sandbox.stop()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        if user is not None and str(user) not in ROOT_USERS:
            raise refusal(f"it asks for the user {user}, and root is the only user")
        if command == _VERIFIER_OPENING:
            await self._seal()
            return ExecResult(stdout="", stderr="", return_code=0)
        self._sealed = False
        result = await self._sandbox.run(
            ["bash", "-c", f"cd -- {shlex.quote(cwd)} || exit; {command}" if cwd else command],
            directory=self._setup.workdir,
            env={**self._setup.env, **(self._merge_env(env) or {})},
            timeout_sec=timeout_sec or None,  # 0 means none, as on Docker
        )
        if self._verifying and self._sandbox.procfs.usage(VERIFIER_DIR).f_bavail == 0:
            raise SandboxKilledError(f"Output filled the {SMALL_MOUNT_MB} MB of {VERIFIER_DIR}, so no reward fits.")
        stdout, stderr = _text(result.stdout, result.stdout_dropped), _text(result.stderr, result.stderr_dropped)
        if callback := self._output_callback():
            if stdout:
                await callback(stdout, "stdout")
            if stderr:
                await callback(stderr, "stderr")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.return_code)

    async def _seal(self) -> None:
        """End the agent's processes, then remove whatever it put where the tests and the reward go."""
        if self._sealed:
            return
        await self._sandbox.kill_all()
        result = await self._sandbox.run(["find", TESTS_DIR, VERIFIER_DIR, "-mindepth", "1", "-delete"], timeout_sec=60)
        if result.return_code != 0:
            raise SandboxKilledError(f"Cannot clear {TESTS_DIR} and {VERIFIER_DIR}: {result.complaint}")
        if bundled := [copy for copy in self._setup.copies if _in_tests(copy.target)]:
            await transfer.upload(self._sandbox, bundled)
        self._sealed = self._verifying = True

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._upload(Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(Path(source_dir), target_dir)

    async def _upload(self, source: Path, target: str) -> None:
        target = self._absolute(target)
        if _in_tests(target):
            await self._seal()
        await transfer.upload(self._sandbox, [Copy(source, target)])

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await transfer.download_file(self._sandbox, self._absolute(source_path), Path(target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await transfer.download_dir(self._sandbox, self._absolute(source_dir), Path(target_dir))

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._setup.workdir, path))


def _in_tests(path: str) -> bool:
    return PurePosixPath(path).is_relative_to(TESTS_DIR)


def _text(data: bytearray, dropped: int) -> str:
    return data.decode(errors="replace") + (f"\n[output cut after {len(data)} bytes]\n" if dropped else "")

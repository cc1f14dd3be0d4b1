"""One running sandbox: start it, run programs in it, watch its limits and end it. Independent of Harbor."""

import asyncio
import itertools
import os
import socket
import struct
import subprocess
from collections.abc import ItemsView, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from environments.images import helpers
from environments.sandbox.errors import SandboxError, SandboxKilledError
from environments.sandbox.host import disk_sizes, explain_failure
from environments.sandbox.layout import (
    BASE_ENV,
    ETC_FILES,
    HOST_TOOLS,
    MB,
    WRITABLE_MOUNTS,
    Extras,
    ImageRoot,
    Limits,
    host_command,
    image_command,
)
from environments.sandbox.pipes import Capture, feed, readable
from environments.sandbox.procfs import Procfs

TIMED_OUT = 124
KILLED = 137
MAX_COMMAND_BYTES = 120_000  # Linux passes at most 128 KiB in one string
_DEADLINE_SEC = 60  # for steps that take milliseconds on an idle machine
_WATCH_INTERVAL_SEC = 0.5
_CHECKS_PER_WALK = 10
_BROKEN = "The commands in the sandbox broke its first process."
_CREDENTIALS = struct.Struct("iII")
# The descriptors at which init.sh holds a new program's pipes.
_STDIN_FD = 5
_STDOUT_FD = 6
_STDERR_FD = 7
_STATUS_FD = 8


@dataclass(frozen=True)
class Completed:
    """A finished program's exit status and output, and how many bytes of each stream passed the limit."""

    return_code: int
    stdout: bytearray
    stderr: bytearray
    stdout_dropped: int
    stderr_dropped: int

    @property
    def error_text(self) -> str:
        """The start of stderr, or else the exit status, for use in a message."""
        return self.stderr[:500].decode(errors="replace").strip() or f"exit status {self.return_code}"


class Sandbox:
    """One bubblewrap sandbox, driven through its first process, init.sh.

    Programs may run concurrently. Call `stop` even if `start` failed.
    """

    def __init__(self, limits: Limits, root: Extras | ImageRoot | None = None) -> None:
        self.limits = limits
        self._root = root or Extras()
        self.tools = helpers.BIN if isinstance(root, ImageRoot) else HOST_TOOLS
        """A PATH of programs that no command can change."""
        self.host_pid = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._procfs: Procfs | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._jobs: set[asyncio.Task[Completed]] = set()
        self._captures: set[Capture] = set()
        self._channel = asyncio.Lock()
        self._breach: str | None = None
        self._is_at_rest = False  # nothing has run since the last check of the limits began

    async def start(self) -> None:
        """Starts bubblewrap, waits for the first process to answer, and begins to watch the limits."""
        try:
            self._spawn()
            async with asyncio.timeout(_DEADLINE_SEC):
                self.host_pid = await self._await_init()
                self._procfs = Procfs(self.host_pid)
        except OSError as error:  # TimeoutError is one
            raise SandboxError(explain_failure(str(error) or "it did not answer in time")) from error
        self._watcher = asyncio.create_task(self._watch())

    def _spawn(self) -> None:
        with ExitStack() as stack:
            if isinstance(self._root, ImageRoot):
                command = image_command(self.limits, self._root)
                passed_fds: list[int] = []
            else:
                command, passed_fds = self._host_command(self._root, stack)
            self._socket, theirs = socket.socketpair()
            stack.enter_context(theirs)
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            # Not in a worker thread: --die-with-parent follows the thread that spawns. It is only a vfork.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                pass_fds=passed_fds,
                env={},
                cwd="/",
                start_new_session=True,
            )

    def _host_command(self, extras: Extras, stack: ExitStack) -> tuple[list[str], list[int]]:
        """Returns the command and the descriptors that it reads, which `stack` closes."""
        etc_fds = {}
        for path, text in ETC_FILES.items():
            etc_fds[path], write_end = os.pipe()
            stack.callback(os.close, etc_fds[path])
            with open(write_end, "w") as file:
                file.write(text)
        copy_fds = {
            f"{folder}/{name}": stack.enter_context(source.open("rb")).fileno()
            for folder, files in extras.folders.items()
            for name, source in files.items()
        }
        return host_command(self.limits, extras, etc_fds, copy_fds), [*etc_fds.values(), *copy_fds.values()]

    async def _await_init(self) -> int:
        """Waits for the greeting of process 1, and returns its pid on the host, which the kernel attaches."""
        greeting = b""
        while not greeting.endswith(b"ready\n"):
            await readable(self._socket.fileno())
            data, ancillary, _, _ = self._socket.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
            if not data:
                raise OSError(greeting.decode(errors="replace") or "bwrap ended without a message")
            greeting += data
        return int(_CREDENTIALS.unpack(ancillary[0][2])[0])

    async def stop(self) -> None:
        """Ends every process, which frees the file systems. It runs to its end even if the caller is cancelled."""
        if self._process is not None:
            self._stopping = self._stopping or asyncio.create_task(self._stop(self._process))
            await asyncio.shield(self._stopping)

    async def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._socket.shutdown(socket.SHUT_WR)
        try:
            await asyncio.to_thread(process.wait, 5)
        except subprocess.TimeoutExpired:
            process.kill()
            await asyncio.to_thread(process.wait)
        self._socket.shutdown(socket.SHUT_RD)
        for capture in list(self._captures):
            capture.close()
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.gather(self._watcher, *self._jobs, return_exceptions=True)
        if self._procfs is not None:
            self._procfs.close()
        self._socket.close()

    @property
    def procfs(self) -> Procfs:
        """The sandbox's /proc. Raises if the sandbox has been broken, or is not running."""
        if self._breach is not None:
            raise SandboxKilledError(self._breach)
        if self._procfs is None or self._stopping is not None:
            raise SandboxError("The sandbox is not running.")
        return self._procfs

    async def run(
        self,
        argv: Sequence[str],
        *,
        directory: str = "/",
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout_sec: float | None = None,
        max_stdout: int | None = None,
        inspects: bool = False,
    ) -> Completed:
        """Runs a program in `directory`, or in / if that is gone. A timeout or a cancellation kills it.

        Without `env`, it is one of the sandbox's own tools. One that `inspects` sees an image's changes and layers.
        """
        env = BASE_ENV | {"PATH": self.tools} if env is None else env
        request = "inspect" if inspects else "run"
        words = [request, directory, "--", *(f"{name}={value}" for name, value in env.items()), *argv]
        if any("\0" in word for word in words):
            raise ValueError("A command and its environment cannot contain a NUL character.")
        # A task of its own, because a cancellation in mid-request would leave the channel out of step.
        abandoned = asyncio.Event()
        job = asyncio.create_task(self._job(words, stdin, max_stdout or self.limits.max_output_bytes, abandoned))
        self._jobs.add(job)
        self._is_at_rest = False
        job.add_done_callback(self._forget)
        try:
            await asyncio.wait([job], timeout=timeout_sec)
        finally:
            abandoned.set()
        return await asyncio.shield(job)

    def _forget(self, job: asyncio.Task[Completed]) -> None:
        self._jobs.discard(job)
        if not job.cancelled():
            job.exception()  # nobody reads the error of a job whose caller was cancelled

    async def _job(self, words: list[str], stdin: bytes, max_stdout: int, abandoned: asyncio.Event) -> Completed:
        """Has process 1 start a program, connects its pipes, and waits for its status.

        Kills it once `abandoned` is set.
        """
        try:
            async with asyncio.timeout(_DEADLINE_SEC), self._channel:
                procfs = self.procfs
                await self._send(words)
                pid = await self._receive_pid()
                stdout = Capture(procfs.open_pipe(_STDOUT_FD, os.O_RDONLY), max_stdout, self._captures)
                stderr = Capture(
                    procfs.open_pipe(_STDERR_FD, os.O_RDONLY), self.limits.max_output_bytes, self._captures
                )
                status = Capture(procfs.open_pipe(_STATUS_FD, os.O_RDONLY), 8, self._captures)
                waits = [asyncio.create_task(event.wait()) for event in (status.closed, abandoned)]
                if stdin:
                    stdin_fd = procfs.open_pipe(_STDIN_FD, os.O_WRONLY)
                    feeder = asyncio.create_task(feed(stdin_fd, stdin))
                    feeder.add_done_callback(lambda _: os.close(stdin_fd))
                await self._send(["release"])
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for task in [*waits, feeder] if stdin else waits:
                task.cancel()

            if not status.closed.is_set():
                await self._kill([-pid, *await asyncio.to_thread(procfs.family, pid)])
                await asyncio.wait_for(status.closed.wait(), _DEADLINE_SEC)
                return_code = TIMED_OUT
            elif reported := status.take():
                return_code = int(reported)
            else:
                await self._kill([])  # raises if the whole sandbox went, and not only this job
                return_code = KILLED
        except OSError as error:
            raise await self._diagnose(error) from error
        return Completed(
            return_code=return_code,
            stdout=stdout.take(),
            stderr=stderr.take(),
            stdout_dropped=stdout.dropped,
            stderr_dropped=stderr.dropped,
        )

    async def kill_all(self, spare: Mapping[int, int] | None = None) -> None:
        """Ends every process but the first, those in `spare` and their descendants. `spare` has start times by pid."""
        spared = (spare or {}).items()
        try:
            async with asyncio.timeout(_DEADLINE_SEC):
                if spared:
                    await self._kill([-1], "STOP")  # so that none can fork while they are listed
                    while remaining := self._all_but(spared):
                        await self._kill(remaining)
                        await asyncio.sleep(0.002)
                    await self._kill([-1], "CONT")
                else:
                    await self._kill([-1])
                    while self.procfs.pids():
                        await asyncio.sleep(0.002)
        except OSError as error:
            raise await self._diagnose(error) from error
        if self.procfs.init_was_limited():
            raise SandboxKilledError(_BROKEN)

    def _all_but(self, spared: ItemsView[int, int]) -> list[int]:
        running = self.procfs.start_times()
        families = {member for pid, _ in running.items() & spared for member in self.procfs.family(pid)}
        return list(running.keys() - families)

    async def _kill(self, pids: Sequence[int], signal: str = "KILL") -> None:
        async with asyncio.timeout(_DEADLINE_SEC), self._channel:
            self.procfs.usage("/")  # fails once process 1 has begun to exit
            if pids:
                await self._send([signal, *map(str, pids)])

    async def _send(self, words: list[str]) -> None:
        encoded = [word.encode(errors="replace") for word in words]
        request = b" ".join(b"%d" % len(word) for word in encoded) + b"\n" + b"".join(encoded)
        await asyncio.get_running_loop().sock_sendall(self._socket, request)

    async def _receive_pid(self) -> int:
        line = await asyncio.get_running_loop().sock_recv(self._socket, 64)
        if not line.strip().isdigit():
            raise ConnectionResetError("its first process ended")
        return int(line)

    async def _diagnose(self, error: OSError) -> Exception:
        """Stops a sandbox that no longer works, and decides whose fault that is."""
        assert self._process is not None
        if self._stopping is None and self._breach is None:
            limited = self.procfs.init_was_limited()
            with suppress(subprocess.TimeoutExpired):
                # Only the host can signal bwrap, so a plain exit means that process 1 was broken from inside.
                if (limited or await asyncio.to_thread(self._process.wait, 2) >= 0) and self._stopping is None:
                    self._breach = _BROKEN
            self._stopping = self._stopping or asyncio.create_task(self._stop(self._process))
        if self._breach is not None:
            return SandboxKilledError(self._breach)
        return SandboxError(f"The sandbox stopped working: {str(error) or 'it did not answer in time'}.")

    async def _watch(self) -> None:
        """Enforces the totals that no rlimit or mount option covers. At rest, only the walks of the disk go on."""
        for check in itertools.count(1):
            await asyncio.sleep(_WATCH_INTERVAL_SEC)
            walks_disk = check % _CHECKS_PER_WALK == 0
            if self._is_at_rest and not walks_disk:
                continue
            try:
                self._is_at_rest = not self._jobs and not self.procfs.pids()
                breach, hogs = await asyncio.to_thread(self._measure, self.procfs, walks_disk)
                if breach:
                    self._breach = breach
                    self._socket.shutdown(socket.SHUT_WR)
                elif hogs:
                    await self._kill(hogs)
            except OSError:
                continue  # if the sandbox is gone, the next command reports it
            except (SandboxError, SandboxKilledError):
                return

    def _measure(self, procfs: Procfs, walks_disk: bool) -> tuple[str | None, list[int]]:
        """Returns the limit that ends the sandbox, if one was passed, and the processes that take too much memory."""
        on_disk = self._root.changes if isinstance(self._root, ImageRoot) else None
        in_memory = [mount for mount in WRITABLE_MOUNTS if mount != "/" or not on_disk]
        files = sum(usage.f_files - usage.f_ffree for usage in map(procfs.usage, in_memory))
        if on_disk and walks_disk:
            sizes = disk_sizes(on_disk)
            files += len(sizes)
            if sum(sizes) > self.limits.storage_mb * MB:
                return f"The sandbox has written more than its limit of {self.limits.storage_mb} MB.", []
        if files > self.limits.max_files:
            return f"The sandbox holds more than its limit of {self.limits.max_files} files.", []
        return None, procfs.memory_hogs(self.limits.memory_mb * MB)

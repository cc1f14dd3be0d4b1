"""What a sandbox can see and use, as a bubblewrap command line."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from environments.sandbox.errors import SandboxError

MB = 1024 * 1024
NOBODY = 65534
TESTS_DIR = "/tests"
VERIFIER_DIR = "/logs/verifier"
SMALL_MOUNT_MB = 64

BASE_ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    # Or a module left under ~/.local would run inside every Python verifier.
    "PYTHONNOUSERSITE": "1",
}
DIRECTORIES = ("/root", "/home", "/tmp", "/var/tmp", "/run", "/opt", "/srv", "/mnt", "/logs/agent", "/logs/artifacts")
WRITABLE_MOUNTS = ("/", TESTS_DIR, "/logs", VERIFIER_DIR, "/dev/shm")

_PROGRAM_DIRS = ("bin", "sbin", "lib", "lib32", "lib64")
READ_ONLY = (*(f"/{name}" for name in _PROGRAM_DIRS), "/usr", "/etc", "/dev", "/proc")

# An allow-list: /usr/local, /usr/src and the rest of /etc are where sites keep their own files and secrets.
_HOST_PATHS = (
    *(f"/usr/{name}" for name in (*_PROGRAM_DIRS, "libexec", "include", "share")),
    # Mounts even where the host has links, so that `rm -rf /` cannot remove them nor a command replace them.
    *(f"/{name}" for name in _PROGRAM_DIRS),
    *(f"/etc/{name}" for name in ("alternatives", "ld.so.cache", "os-release")),
)
ETC_FILES = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/profile": "PS1='\\u@\\h:\\w\\$ '\n",
    "/etc/init.sh": Path(__file__).with_name("init.sh").read_text(),
}


@dataclass(frozen=True)
class Limits:
    memory_mb: int = 2048
    storage_mb: int = 1024
    max_processes: int = 256
    max_files: int = 200_000
    max_output_bytes: int = MB
    max_download_mb: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise SandboxError(f"The sandbox limit {name} must be a positive integer, not {value!r}.")


@dataclass(frozen=True)
class Extras:
    """What a sandbox sees beside the host's programs. It can change none of it."""

    programs: Path | None = None
    """A host folder that becomes /usr/local. If the owner is root, `nobody` must be able to read it."""
    folders: Mapping[str, Mapping[str, Path]] = field(default_factory=dict)
    """By its path inside, the host files that a folder gets copies of, each by its path in that folder."""


def bwrap_command(limits: Limits, extras: Extras, etc_fds: dict[str, int], copy_fds: dict[str, int]) -> list[str]:
    """The command that starts a sandbox. The descriptors are to read ETC_FILES and the extra files from."""

    def tmpfs(path: str, size_mb: int) -> list[str]:
        return ["--size", str(size_mb * MB), "--tmpfs", path]

    args = [*_leave_root(), _find("bwrap", "bubblewrap"), "--unshare-all", "--unshare-user", "--disable-userns"]
    args += ["--die-with-parent", "--new-session", "--as-pid-1", "--hostname", "sandbox", "--uid", "0", "--gid", "0"]
    # Commands lose SETPCAP, and the kernel lets no process inspect one that has a capability it lacks.
    # The other two reach only the sandbox's own files, and make root behave as tasks expect.
    args += ["--cap-drop", "ALL"]
    for capability in ("CAP_SETPCAP", "CAP_DAC_OVERRIDE", "CAP_FOWNER"):
        args += ["--cap-add", capability]

    args += [*tmpfs("/", limits.storage_mb), "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/usr", "--tmpfs", "/etc"]
    for path in _HOST_PATHS:
        args += ["--ro-bind-try", path, path]
    for path, fd in etc_fds.items():
        args += ["--perms", "0644", "--file", str(fd), path]
    # Mounts of their own keep room for the verifier on a full disk, and cannot be swapped for links.
    args += tmpfs(TESTS_DIR, limits.storage_mb)
    for path in ("/logs", VERIFIER_DIR, "/dev/shm"):
        args += tmpfs(path, SMALL_MOUNT_MB)
    for path in DIRECTORIES:
        args += ["--perms", "1777" if path.endswith("/tmp") else "0755", "--dir", path]
    if extras.programs:
        args += ["--ro-bind", str(extras.programs), "/usr/local"]
    for path in extras.folders:
        args += ["--tmpfs", path]
    for path, fd in copy_fds.items():
        args += ["--perms", "0444", "--file", str(fd), path]
    for path in ("/usr", "/etc", "/dev", *extras.folders):
        args += ["--remount-ro", path]

    args += ["--chdir", "/", "--clearenv", "--setenv", "PATH", "/usr/bin:/bin"]
    return [*args, "bash", "--norc", "/etc/init.sh", str(limits.max_processes), str(limits.memory_mb * 1024)]


def _leave_root() -> list[str]:
    """RLIMIT_NPROC does not bind real root, so root starts its sandboxes as nobody."""
    if os.geteuid() != 0:
        return []
    ranges = [[int(word) for word in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    if not any(first <= NOBODY < first + count for first, _, count in ranges):
        if any(outside == 0 for _, outside, _ in ranges):
            raise SandboxError(f"This process is root and has no uid {NOBODY} to run a sandbox as. Run it as a user.")
        return []  # root in name only, inside an ordinary user's namespace
    # Not Popen(user=), which would fork the whole trainer instead of using vfork.
    return [_find("setpriv", "util-linux"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def _find(program: str, package: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise SandboxError(explain_failure(f"{program} is not on PATH", f"Install the {package} package"))
    return os.path.abspath(path)


def explain_failure(cause: str, remedy: str | None = None) -> str:
    """The message for a sandbox that does not start: its cause, the likely remedy and the alternatives."""
    if remedy is None and "Unknown option" in cause:
        remedy = "Install bubblewrap 0.8 or newer"
    remedy = remedy or (
        "It needs Linux 5.14 and bash 5.1 or newer, coreutils, tar and setpriv. Enable unprivileged user namespaces "
        "(sysctl user.max_user_namespaces=15000; on Debian kernel.unprivileged_userns_clone=1; under Ubuntu's "
        "AppArmor kernel.apparmor_restrict_unprivileged_userns=0; in Docker, --privileged)"
    )
    return (
        f"The bubblewrap sandbox cannot start: {cause.strip().rstrip('.')}.\n{remedy}, or set "
        "terminal_bench_config.harbor.environment_type= to docker, podman, apptainer or daytona."
    )

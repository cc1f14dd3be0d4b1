"""The Ray cluster that a job runs on: a private local one, or the one at `RAY_ADDRESS`."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING
from unittest.mock import patch

import psutil

from skyrl_core.errors import UserError
from skyrl_core.process import STOP_SIGNALS, noting_signals, stop_phoning_home

if TYPE_CHECKING:
    from skyrl_core.runtime.backend import ActorBackend

# Only requests and summaries travel through Ray. Tokens go by file, and weights by broadcast.
OBJECT_STORE_BYTES = 512 * 2**20
# The autoscaler, the relay of logs to the driver, and what is left of the dashboard when it is off.
IDLE_SERVICES = ("start_monitor", "start_log_monitor", "start_api_server")


@contextmanager
def ray_cluster(*, uses_gpus: bool = True, launcher: Path | None = None) -> Iterator["ActorBackend"]:
    """Starts or joins the cluster, and yields its back end. Enter it before anything imports Ray.

    Actors are started with the `launcher` in place of Python, if there is one.
    """
    stop_phoning_home()
    if launcher:
        # An actor now reports to Ray only after the imports, and Ray would give it a minute.
        os.environ.setdefault("RAY_worker_register_timeout_seconds", "600")
    address = os.environ.get("RAY_ADDRESS")
    with _joined(address) if address else _private() as logs:
        from skyrl_core.runtime.ray_backend import RayBackend

        yield RayBackend(logs, uses_gpus=uses_gpus, launcher=launcher)


def _import_ray() -> ModuleType:
    """Imports Ray without the driver's crash handler, whose removal in `ray.shutdown` would make SIGTERM fatal."""
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    import ray

    del os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"]
    return ray


def _connect(ray: ModuleType, **options: object) -> None:
    ours = signal.getsignal(signal.SIGTERM)  # Ray's would exit with status 15, which reads as a failure
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, configure_logging=False, **options)
    finally:
        signal.signal(signal.SIGTERM, ours)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address.startswith(("127.", "localhost")):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = _import_ray()
    try:
        _connect(ray, address=address)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def new_cluster_variables(*, loopback: bool) -> dict[str, str]:
    """Returns the variables that every process of one new Ray cluster needs."""
    return {
        "SPT_NOENV": "1",  # setting a process's title would erase the environment that `started_processes` reads
        # On loopback, Ray also asks no public address for our own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",
        "RAY_AUTH_MODE": "token",  # other users of a machine can reach even loopback
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",  # an actor has variables of its own, so no idle worker suits it
    }


@contextmanager
def ray_folder() -> Iterator[str]:
    """Makes a node's private temporary folder. Give Ray one below it, since Ray opens its own to everyone."""
    # Ray's socket paths must fit into 107 bytes, which a scheduler's TMPDIR often does not allow.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="skyrl-", dir=parent, ignore_cleanup_errors=True) as folder:
        # A starting head asks cloud metadata addresses where it runs, unless it finds this file in its home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        yield folder


def folder_variables(folder: str) -> dict[str, str]:
    """Returns the variables that put Ray's home in the folder. vLLM's sockets need a short path too."""
    return {"HOME": folder, "VLLM_RPC_BASE_PATH": os.environ.get("VLLM_RPC_BASE_PATH", folder)}


@contextmanager
def _without_idle_services() -> Iterator[None]:
    """Keeps Ray from starting three processes that do nothing for a private cluster, and take half of its start.

    `ray.init` has no option for this. A release that renames the methods only starts them again.
    """
    node = getattr(sys.modules.get("ray._private.node"), "Node", None)
    with ExitStack() as patches:
        for method in IDLE_SERVICES:
            if hasattr(node, method):
                patches.enter_context(patch.object(node, method))
        yield


@contextmanager
def _in_groups_of_their_own() -> Iterator[None]:
    """Starts Ray's processes outside our process group, since the last checkpoint needs them after a stop signal.

    `timeout`, `kill %1` and a closed terminal signal the whole group. The kernel still ends them when we die.
    """
    services = sys.modules.get("ray._private.services")
    with ExitStack() as patches:
        if popen := getattr(services, "ConsolePopen", None):  # no part of Ray's public interface
            patches.enter_context(patch.object(services, "ConsolePopen", partial(popen, process_group=0)))
        yield


def _start_in(ray: ModuleType, folder: str) -> None:
    options = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES, "_temp_dir": f"{folder}/ray"}
    try:
        with patch.dict(os.environ, folder_variables(folder)), _without_idle_services(), _in_groups_of_their_own():
            _connect(ray, address="local", **options)
    except Exception as error:  # Ray raises this very class when a busy machine takes over 30 seconds
        raise UserError(f"Ray did not start on this machine: {error}") from None


@contextmanager
def _agents_ending_with_us() -> Iterator[None]:
    """Ends the raylet's agents if this process is killed. They would try to report that to Ray for another minute."""
    agents = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == "raylet":
                agents += [str(agent.pid) for agent in child.children()]
    command = ["/bin/sh", "-c", 'read -r line; kill -KILL "$@"', "watch", *agents]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watch:
        try:
            yield
        finally:
            watch.kill()


@contextmanager
def _private() -> Iterator[Path]:
    """Yields the folder of Ray's own logs."""
    os.environ.update(new_cluster_variables(loopback=True))
    ray = _import_ray()
    with ray_folder() as folder:
        try:
            _start_in(ray, folder)
            with _agents_ending_with_us():
                yield Path(folder, "ray", "session_latest", "logs")
        finally:
            # An impatient second Ctrl-C must not cut this short.
            with noting_signals(STOP_SIGNALS):
                ours = started_processes("RAY_AUTH_TOKEN", os.environ["RAY_AUTH_TOKEN"])
                ray.shutdown()
                kill_all(ours)


def kill_all(processes: list[psutil.Process]) -> None:
    """Kills those of the processes that are left, and waits a moment for them to go."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


def started_processes(variable: str, mark: str) -> list[psutil.Process]:
    """Finds our descendants, including orphans, which only the inherited `variable` gives away."""
    found = psutil.Process().children(recursive=True)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(variable) == mark:
                found.append(process)
    return found

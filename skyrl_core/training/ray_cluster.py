"""A private local Ray, or the one at `RAY_ADDRESS`."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from skyrl_core.errors import UserError
from skyrl_core.process import stop_phoning_home
from skyrl_core.training.layout import Node

# Only requests and summaries travel through Ray. Tokens go by file, and weights by broadcast.
_OBJECT_STORE_BYTES = 512 * 2**20
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR, "configure_logging": False}


@contextmanager
def ray_cluster() -> Iterator[Path | None]:
    """Yields the folder of Ray's own logs if the cluster is private. Enter it before anything imports Ray."""
    stop_phoning_home()
    if address := os.environ.get("RAY_ADDRESS"):
        with _joined(address):
            yield None
    else:
        with _private() as logs:
            yield logs


def cluster_nodes() -> list[Node]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(r.get("CPU", 0)), int(r.get("GPU", 0)), int(r.get("memory", 0))) for r in resources]


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address.startswith(("127.", "localhost")):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    try:
        ray.init(address=address, **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private() -> Iterator[Path]:
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # stay on loopback, and ask no public address for our own
        RAY_AUTH_MODE="token",  # other users of this machine can reach loopback
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_enable_worker_prestart="0",
    )
    import ray

    before = set(psutil.Process().children(recursive=True))
    # Ray's socket paths must fit into 107 bytes, which a scheduler's TMPDIR often does not allow.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="skyrl-", dir=parent, ignore_cleanup_errors=True) as folder:
        # A starting head asks cloud metadata addresses where it runs, unless it finds this file in its home.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with patch.dict(os.environ, HOME=folder):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    _temp_dir=folder,
                    **_QUIET,
                )
            yield Path(folder, "session_latest", "logs")
        finally:
            ours = set(psutil.Process().children(recursive=True)) - before
            ray.shutdown()
            for process in ours:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(ours, timeout=2)

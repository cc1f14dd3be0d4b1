"""Installs a program once, as a layer of the image store that runs on any task's root and needs no network."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from environments.agents import python_runtime
from environments.images.image import Image, Layer, digest_of
from environments.images.plan import ARCHITECTURE
from environments.images.store import Store, file_digest
from environments.sandbox.errors import SandboxError

logger = logging.getLogger("skyrl_core.tasks")

STAMP = "stamp"
"""The file in a bundle that holds its key."""
_LAYOUT_VERSION = 1
_INSTALL_SEC = 1800
_OWN_UV = Path(__file__).parents[2] / ".tools/bin/uv"


@dataclass(frozen=True)
class Bundle:
    """The packages and files that one program needs, which a sandbox gets as one folder."""

    title: str
    npm: Mapping[str, str] = field(default_factory=dict)
    """Packages of npm, by the folder that each is unpacked into. Their dependencies are not installed."""
    has_python: bool = False
    """Whether it has a copy of this process's Python, as `bin/python`."""
    python_packages: Sequence[str] = ()
    """Requirements that are installed without their dependencies."""
    python_dependencies: Sequence[str] = ()
    """Requirements that are installed with theirs, in the versions that this process has."""
    files: Mapping[str, str] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """The name under which the store records it."""
        return digest_of(["bundle", _LAYOUT_VERSION, ARCHITECTURE, self])


def find_bundle(bundle: Bundle, store: Store) -> Layer:
    """Returns the bundle's layer, or raises `SandboxError` if it has not been installed."""
    if (image := store.find(bundle.key)) is None:
        raise SandboxError(f"{bundle.title} is not in {store.folder}. Run `skyrl-core prepare` to install it.")
    return image.layers[0]


def install_bundle(bundle: Bundle, store: Store) -> None:
    """Downloads the bundle into the store, unless it is there. No code of its packages runs on this machine."""
    if store.find(bundle.key):
        return
    logger.info("Installing %s into %s", bundle.title, store.folder)
    with tempfile.TemporaryDirectory(prefix="bundle-") as scratch, store.workspace() as workspace:
        root = Path(scratch, "root")
        root.mkdir()
        _fill(root, bundle, Path(scratch))
        # It stays uncompressed, because other sandboxes unpack it with whatever tar their image has.
        archive = workspace / "layer"
        _run(["tar", "-c", "--owner=0", "--group=0", "--mode=u+w,go+rX,go-w", "-f", archive, "."], root)
        with archive.open("rb") as file:
            os.fsync(file.fileno())
        layer = Layer(file_digest(archive), "none")
        store.keep(layer, archive)
    store.record(bundle.key, Image((layer,)))


def _fill(root: Path, bundle: Bundle, scratch: Path) -> None:
    for folder, package in bundle.npm.items():
        _add_npm_package(package, root / folder, scratch)
    if bundle.python_packages:
        _add_python_packages(bundle, root / python_runtime.PACKAGES, scratch)
    if bundle.has_python:
        python_runtime.add_python(root)
    for name, text in {**bundle.files, STAMP: bundle.key}.items():
        (root / name).write_text(text)


def _add_npm_package(package: str, folder: Path, scratch: Path) -> None:
    if not shutil.which("npm"):
        raise SandboxError("npm is not on PATH. It comes with Node.js, and only the machine that prepares needs it.")
    output = _run(["npm", "pack", "--ignore-scripts", "--no-update-notifier", "--loglevel=error", package], scratch)
    folder.mkdir()
    _run(["tar", "-x", "--no-same-owner", "--strip-components=1", "-f", scratch / output.split()[-1]], folder)


def _add_python_packages(bundle: Bundle, folder: Path, scratch: Path) -> None:
    constraints = scratch / "constraints.txt"
    versions = {each.name: each.version for each in reversed(list(metadata.distributions()))}
    constraints.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    if uv := shutil.which("uv") or shutil.which(_OWN_UV):
        install = [uv, "pip", "install", "--python", sys.executable, "--link-mode=copy"]
    else:
        install = [sys.executable, "-m", "pip", "install", "--no-compile"]
    install += ["--quiet", "--only-binary=:all:", "--target", str(folder)]
    _run([*install, "--constraint", constraints, *bundle.python_dependencies], scratch)
    _run([*install, "--no-deps", *bundle.python_packages], scratch)


def _run(command: Sequence[str | Path], cwd: Path) -> str:
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_INSTALL_SEC
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{name} took more than {_INSTALL_SEC} s") from None
    if result.returncode:
        raise SandboxError(f"{name} failed: {' '.join(result.stderr.split())[:600]}")
    return result.stdout

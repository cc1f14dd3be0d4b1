"""Images by name: where one comes from, and fetching it into the store with skopeo."""

import ipaddress
import json
import re
import shutil
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import urlsplit

from environments.images.image import DEFAULT_PATH, Image, Layer, digest_of
from environments.images.plan import ARCHITECTURE
from environments.images.processes import run_logged
from environments.images.store import Store
from environments.sandbox.errors import BuildError, SandboxError

_SETTING = "terminal_bench_config.images.sources"
_NAME = re.compile(r"[A-Za-z0-9\[][\w.:/@\[\]-]*")


def full_name(name: str) -> str:
    """Adds the registry and tag that Docker would assume: `ubuntu` is `docker.io/library/ubuntu:latest`."""
    if not _NAME.fullmatch(name):
        raise BuildError(f"{name!r} is not an image's name")
    registry, slash, path = name.partition("/")
    if not slash or not (set(registry) & set(".:") or registry == "localhost"):
        registry = "docker.io"
        path = name
    if name.endswith("/"):  # a prefix
        return f"{registry}/{path}"
    if registry == "docker.io" and "/" not in path:
        path = f"library/{path}"
    path = re.sub(r":[^/@]+@", "@", path)  # skopeo takes a tag or a digest, and the digest decides
    return f"{registry}/{path}" if ":" in path else f"{registry}/{path}:latest"


def source_of(name: str, sources: Sequence[str]) -> str:
    """Returns the full name or the absolute path that an image is taken from. The longest matching entry wins."""
    wanted = full_name(name)
    entries = {full_name(key): source for key, _, source in (entry.partition("=") for entry in sources)}
    matches = [key for key in entries if key == wanted or (key.endswith("/") and wanted.startswith(key))]
    if not matches:
        return wanted
    key = max(matches, key=len)
    source = f"{entries[key].rstrip('/')}/{wanted.removeprefix(key)}" if key.endswith("/") else entries[key]
    return source if source.startswith("/") else full_name(source)


def archive_state(source: str) -> tuple[int, int] | None:
    """Returns the size and time of an archive, by which a replaced one is noticed.

    None for a name, or a missing file.
    """
    if source.startswith("/"):
        with suppress(OSError):
            status = (Path(source, "index.json") if Path(source).is_dir() else Path(source)).stat()
            return status.st_size, status.st_mtime_ns
    return None


def pull_key(source: str) -> str:
    """Returns the store's key for a source.

    A name stays with the image that it first gave, so a tag that moves cannot change a run's tasks.
    """
    return digest_of(["pull", source, archive_state(source), ARCHITECTURE])


async def pull(name: str, source: str, store: Store, log: IO[bytes] | None) -> Image:
    """Copies an image's layers from `source` into the store, and returns the image. Messages call it `name`."""
    skopeo = shutil.which("skopeo")
    if skopeo is None:
        raise SandboxError(f"To fetch the image {name}, install skopeo. scripts/setup does, or prints the command.")
    options = ["--retry-times=2", "--remove-signatures", f"--dest-shared-blob-dir={store.blobs}"]
    if _is_on_loopback(source):
        options.append("--src-tls-verify=false")
    # Without a policy file skopeo refuses everything. Like Docker's, the usual one accepts everything.
    policy = [] if Path("/etc/containers/policy.json").exists() else ["--insecure-policy"]
    with store.workspace() as folder:
        (store.blobs / "sha256").mkdir(parents=True, exist_ok=True)
        # skopeo checks each blob in the layout's folder, and then renames it into the store.
        command = [skopeo, *policy, "copy", *options, _location(name, source), f"oci:{folder.name}"]
        result = await run_logged(command, log, cwd=folder.parent)
        if result.status:
            raise BuildError(
                f"The image {name} cannot be fetched from {source}: {result.last_lines}. "
                f"Run `skyrl-core prepare --retry` where it can be, or give a mirror or an archive in {_SETTING}."
            )
        index = json.loads((folder / "index.json").read_bytes())
    manifest = _read_blob(store, index["manifests"][0])
    return _image(name, manifest["layers"], _read_blob(store, manifest["config"]))


def _is_on_loopback(source: str) -> bool:
    host = urlsplit(f"//{source}").hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _location(name: str, source: str) -> str:
    """Returns a source as skopeo writes it."""
    if not source.startswith("/"):
        return f"docker://{source}"
    if Path(source).is_dir():
        return f"oci:{source}"
    try:
        with tarfile.open(source) as archive:
            names = {member.removeprefix("./") for member in archive.getnames()}
    except (OSError, tarfile.TarError) as error:
        raise SandboxError(f"{_SETTING}: the archive for {name} cannot be read: {error}") from None
    if not names & {"manifest.json", "index.json"}:
        raise SandboxError(f"{_SETTING}: {source} is neither an OCI archive nor one that `docker save` wrote")
    return f"docker-archive:{source}" if "manifest.json" in names else f"oci-archive:{source}"


def _read_blob(store: Store, descriptor: dict[str, Any]) -> dict[str, Any]:
    return json.loads((store.blobs / "sha256" / _hex_digest(descriptor)).read_bytes())


def _hex_digest(descriptor: dict[str, Any]) -> str:
    if not (match := re.fullmatch("sha256:([0-9a-f]{64})", descriptor["digest"])):
        raise BuildError(f"An image has the digest {descriptor['digest']!r}, which is no SHA-256")
    return match[1]


def _compression(media_type: str) -> Literal["gzip", "zstd", "none"]:
    if media_type.endswith("gzip"):
        return "gzip"
    return "zstd" if media_type.endswith("zstd") else "none"


def _image(name: str, layers: list[dict[str, Any]], description: dict[str, Any]) -> Image:
    platform = f"{description.get('os')}/{description.get('architecture')}"
    if platform != f"linux/{ARCHITECTURE}":
        raise BuildError(f"The image {name} is for {platform}, and this machine is linux/{ARCHITECTURE}")
    config = description.get("config") or {}
    env = {name: value for name, _, value in (entry.partition("=") for entry in config.get("Env") or [])}
    return Image(
        layers=tuple(Layer(_hex_digest(layer), _compression(layer["mediaType"])) for layer in layers),
        env={"PATH": DEFAULT_PATH} | env,
        workdir=config.get("WorkingDir") or "/",
        user=config.get("User") or "",
        shell=tuple(config.get("Shell") or Image().shell),
        entrypoint=tuple(config.get("Entrypoint") or ()),
        on_build=tuple(config.get("OnBuild") or ()),
    )

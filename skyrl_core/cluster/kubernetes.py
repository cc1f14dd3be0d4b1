"""A config as a KubeRay `RayJob`: writing, deploying, showing and cancelling it."""

import hashlib
import json
import os
import re
import shlex
import time
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from skyrl_core.cluster import image
from skyrl_core.cluster.job import Job, call
from skyrl_core.cluster.profile import Kubernetes, seconds_of
from skyrl_core.config.base import leaves, user_path
from skyrl_core.config.generic import ARCHIVE_DIR_KEY, TRIALS_DIR_KEY
from skyrl_core.config.resolved import dump_resolved
from skyrl_core.config.schema import Config
from skyrl_core.errors import RunError, UserError
from skyrl_core.files import write_atomically
from skyrl_core.placement.roles import is_loopback
from skyrl_core.process import NO_PHONING_HOME
from skyrl_core.runtime.ray_cluster import OBJECT_STORE_BYTES

_LABEL = "skyrl-core/run"
_CONFIG_MOUNT = "/etc/skyrl-core"
_MAX_NAME_LENGTH = 47  # KubeRay's limit for a RayJob
_TEMPLATE_KEY = "generator.engine_init_kwargs.custom_chat_template_chat_completion_path"
_INPUT_PATH_KEYS = (
    "data.train_data",
    "data.val_data",
    "trainer.policy.model.path",
    "trainer.ref.model.path",
    "teacher.model_path",
    _TEMPLATE_KEY,
)
_OUTPUT_PATH_KEYS = ("trainer.ckpt_path", "trainer.export_path", "trainer.resume_path", TRIALS_DIR_KEY, ARCHIVE_DIR_KEY)
_POLL_SEC = 2


def launch(job: Job[Kubernetes], config: Config, *, dry_run: bool, replaces: bool) -> None:
    """Builds the image, deploys the job as a RayJob, and waits until it has started.

    A dry run only writes the files. With `replaces`, a RayJob of the same name is removed even if it still runs.
    """
    profile = job.profile
    repository = profile.image
    tagged = ":" in profile.image.rpartition("/")[2]
    if profile.build == tagged:
        raise UserError("cluster.image needs a tag where cluster.build is false, and none where it is true")
    runs = [user_path(config.experiments_dir), job.folder.parent]
    files = image.tree_files(profile.include, without=runs) if profile.build else []
    left_out = sorted(image.untracked_files(without=runs) - set(files)) if profile.build else []
    in_pods = _config_for_pods(job, config, files, left_out)
    if left_out:
        names = ", ".join(str(path.relative_to(image.ROOT)) for path in left_out[:5])
        print(
            f"The image lacks {len(left_out)} file(s) that are neither in git nor in cluster.include, such as {names}"
        )
    reference = f"{repository}:{image.content_tag(files, profile.platform)}" if profile.build else repository
    text, secrets = dump_resolved(in_pods)
    objects = _objects(job, reference, text, bool(secrets))
    if job.serves and not is_loopback(config.server.host):  # on loopback, `kubectl port-forward` reaches it
        objects.append(_service(job, config.server.port))
    manifest = yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False)
    if not dry_run:
        if not replaces:
            _refuse_if_running(job)
        _check_cluster(job, config, manifest)
        job.folder.mkdir(parents=True, exist_ok=True)  # it may fail, and nothing is removed yet
        if profile.build:
            image.build_and_push(files, reference, profile.platform)
            if not replaces:  # one may have started during the build
                _refuse_if_running(job)
        cancel(job)
    job.write(in_pods)
    file = job.folder / "rayjob.yaml"
    write_atomically(file, manifest.encode())
    if dry_run:
        print(f"Dry run: nothing was built or applied. The RayJob is in {file}")
        return
    if secrets:  # on standard input, so that they are in no file and no command line
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(job), "stringData": secrets}
        _kubectl(job, "create", "--filename=-", stdin=json.dumps(secret))
    _kubectl(job, "apply", f"--filename={file}")
    print(f"Deployed {reference}. Waiting for it to start", flush=True)
    _wait_for_start(job)


def _config_for_pods(job: Job[Kubernetes], config: Config, files: list[Path], left_out: list[Path]) -> Config:
    """Checks that the pods can reach the config's paths, and moves the run folder to the shared volume.

    Pods see only the image's copy of the working tree, and that volume.
    """
    mount = PurePosixPath(job.profile.mount_path)
    settings = leaves(config)
    settings |= {f"data.{split}_data": config.data.paths(split) for split in ("train", "val")}
    for key in (*_INPUT_PATH_KEYS, *_OUTPUT_PATH_KEYS):
        for path in filter(None, settings[key] if isinstance(settings[key], list) else [settings[key]]):
            in_image = key in _INPUT_PATH_KEYS and not path.startswith(("/", "~", ".."))  # or on the Hub
            if not in_image and not PurePosixPath(os.path.normpath(path)).is_relative_to(mount):
                raise UserError(f"{key}: the pods would not share {path}. Give a path below {mount}.")
            if not (in_image and files and os.path.exists(path)):
                continue
            place = Path(os.path.normpath(image.ROOT / path))
            lacking = [file.relative_to(image.ROOT) for file in left_out if file.is_relative_to(place)]
            if lacking or not any(file.is_relative_to(place) for file in files):
                raise UserError(
                    f"{key}: the image would not have {lacking[0] if lacking else path}, which git does not track in "
                    f"{image.ROOT}. Add it to git or to cluster.include, or put it below {mount}."
                )
    if job.links > 1 and config.trainer.resume_mode != "latest":
        raise UserError("On Kubernetes, --max_restarts repeats the same command, so it needs resume_mode=latest")
    return config.model_copy(update={"experiments_dir": str(mount / "experiments")})


def _refuse_if_running(job: Job[Kubernetes]) -> None:
    if (state := _state(job).deployment) not in ("Absent", "Complete", "Failed", "ValidationFailed"):
        raise UserError(
            f"The RayJob {_name(job)} has not ended ({state}). Wait, choose another --job_name, or add --replace, "
            "which removes it without a checkpoint."
        )


def _check_cluster(job: Job[Kubernetes], config: Config, manifest: str) -> None:
    """Finds what would make the deployment fail, before a long build and before the existing job is removed."""
    if not config.trainer.policy.model.path:
        raise UserError("trainer.policy.model.path is not set")
    needed = [f"persistentvolumeclaim/{job.profile.volume_claim}", *(f"secret/{name}" for name in job.profile.secrets)]
    _kubectl(job, "get", *needed, "--output=name")
    _kubectl(job, "apply", "--dry-run=server", "--validate=strict", "--filename=-", stdin=manifest)


def _name(job: Job[Kubernetes]) -> str:
    """Returns a valid Kubernetes name for the job.

    A name that had to change gets a hash, so two runs never share one.
    """
    if len(job.name) <= _MAX_NAME_LENGTH and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", job.name):
        return job.name
    plain = re.sub(r"[^a-z0-9]+", "-", job.name.lower()).lstrip("0123456789-")[: _MAX_NAME_LENGTH - 9].rstrip("-")
    return f"{plain or 'run'}-{hashlib.sha256(job.name.encode()).hexdigest()[:8]}"


def _metadata(job: Job[Kubernetes], suffix: str = "-launch") -> dict[str, Any]:
    namespace = {"namespace": job.profile.namespace} if job.profile.namespace else {}
    return {"name": _name(job) + suffix, **namespace, "labels": {_LABEL: _name(job)}}


def _objects(job: Job[Kubernetes], reference: str, config_text: str, has_secrets: bool) -> list[dict[str, Any]]:
    """Returns the ConfigMap that holds the config, and the RayJob."""
    profile = job.profile
    labels = {"labels": {_LABEL: _name(job)}}
    variables = NO_PHONING_HOME | {"HF_HOME": f"{profile.mount_path}/huggingface"} | profile.environment
    amounts = {profile.gpu_resource: job.gpus, "cpu": profile.cpus_per_node, "memory": profile.memory}
    resources = {name: amount for name, amount in amounts.items() if amount}
    secrets = list(profile.secrets)
    if has_secrets:
        secrets.append(_metadata(job)["name"])
    mounts = {"shared": profile.mount_path, "config": _CONFIG_MOUNT, "shm": "/dev/shm"}
    container = {
        "name": "ray",
        "image": reference,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        "resources": {"requests": resources, "limits": resources},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    volumes = [
        {"name": "shared", "persistentVolumeClaim": {"claimName": profile.volume_claim}},
        {"name": "config", "configMap": {"name": _metadata(job)["name"]}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},  # NCCL needs more than a container's 64 MB
    ]
    group = {
        "rayStartParams": {"num-gpus": str(job.gpus), "object-store-memory": str(OBJECT_STORE_BYTES)},
        "template": {"metadata": labels, "spec": profile.pod | {"containers": [container], "volumes": volumes}},
    }
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), job.nodes - 1)
    submitter = {"restartPolicy": "Never", "containers": [{"name": "submitter", "image": reference}]}
    spec = {
        "entrypoint": f"python -m {job.program} resolved_config={_CONFIG_MOUNT}/config.yaml",
        "backoffLimit": job.links - 1,
        **({"activeDeadlineSeconds": seconds_of(profile.time_limit)} if profile.time_limit else {}),
        "shutdownAfterJobFinishes": True,
        "submitterPodTemplate": {"metadata": labels, "spec": profile.pod | submitter},
        "rayClusterSpec": {
            "rayVersion": version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": group,
            "workerGroupSpecs": [{"groupName": "nodes", **counts, **group}] if job.nodes > 1 else [],
        },
    }
    return [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": _metadata(job), "data": {"config.yaml": config_text}},
        {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": _metadata(job, ""), "spec": spec},
    ]


def _service(job: Job[Kubernetes], port: int) -> dict[str, Any]:
    """Returns a Service that reaches the Tinker server from within the cluster.

    The driver, and so the server, runs in the head's pod.
    """
    spec = {"selector": {_LABEL: _name(job), "ray.io/node-type": "head"}, "ports": [{"name": "http", "port": port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(job, "-tinker"), "spec": spec}


class _Dumper(yaml.SafeDumper):
    """A YAML writer whose output kubectl reads as it was meant, and which uses no aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        """Writes a repeated object out in full each time."""
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Writes text of several lines as a block, and quotes text that kubectl would take for another type."""
        if tag.endswith(":str") and "\n" in value:
            style = "|"
        elif tag.endswith(":str") and re.fullmatch(r"[yYnN]|[-+.\d].*", value):
            style = '"'  # kubectl reads `1e-6` and `y` as a number and a boolean, which PyYAML does not expect
        return super().represent_scalar(tag, value, style)


def _kubectl_command(job: Job[Kubernetes]) -> list[str]:
    options = {"context": job.profile.context, "namespace": job.profile.namespace}
    return ["kubectl", *(f"--{name}={value}" for name, value in options.items() if value)]


def _kubectl(job: Job[Kubernetes], *arguments: str, stdin: str = "") -> str:
    return call([*_kubectl_command(job), *arguments], stdin=stdin, timeout=600)


class _State(NamedTuple):
    """What Kubernetes says of a RayJob."""

    deployment: str
    """KubeRay's `jobDeploymentStatus`, or "Absent" if there is no such RayJob."""
    detail: str
    """Ray's own status of the job, followed by its message."""


def _state(job: Job[Kubernetes]) -> _State:
    found = _kubectl(job, "get", f"rayjob/{_name(job)}", "--ignore-not-found", "--output=json")
    state = json.loads(found).get("status", {}) if found.strip() else {"jobDeploymentStatus": "Absent"}
    detail = " ".join(filter(None, [state.get("jobStatus"), state.get("message")]))
    return _State(deployment=state.get("jobDeploymentStatus") or "New", detail=detail)


def _wait_for_start(job: Job[Kubernetes]) -> None:
    deadline = time.monotonic() + job.profile.join_sec
    while (state := _state(job)).deployment not in ("Running", "Complete"):
        if state.deployment in ("Failed", "ValidationFailed", "Absent"):
            raise RunError(status(job))
        if time.monotonic() > deadline:
            limit = f"cluster.join_sec={job.profile.join_sec}"
            raise RunError(f"It has not started within {limit}, and stays deployed until --cancel.\n{status(job)}")
        time.sleep(_POLL_SEC)
    if state.detail.startswith("FAILED"):
        raise RunError(status(job))
    print(status(job))


def status(job: Job[Kubernetes]) -> str:
    """Describes the RayJob and its pods, and gives the command that follows its logs."""
    pods = _kubectl(job, "get", "pods", f"--selector={_LABEL}={_name(job)}")
    logs = shlex.join([*_kubectl_command(job), "logs", "--follow", f"job/{_name(job)}"])
    return f"RayJob {_name(job)}: {' '.join(_state(job)).strip()}\n{pods}Logs: {logs}"


def cancel(job: Job[Kubernetes]) -> str:
    """Removes the job's objects, but not its volume, and says what was removed.

    They are found by our label, which also finds the pods that have outlived their RayJob.
    """
    other_kinds = "pods,configmaps,secrets,services" if job.serves else "pods,configmaps,secrets"
    removed = [
        _kubectl(job, "delete", kinds, f"--selector={_LABEL}={_name(job)}", "--cascade=foreground", "--output=name")
        for kinds in ("rayjobs", other_kinds)
    ]
    return f"Removed {', '.join(''.join(removed).split()) or 'nothing'}"

"""A config on a cluster: its size, and the files in the run's `launch/` folder."""

import glob
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from skyrl_core.cluster.profile import Kubernetes, Slurm
from skyrl_core.config.base import user_path
from skyrl_core.config.resolved import dump_resolved
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.files import write_atomically
from skyrl_core.placement.layout import is_meant_for_one_gpu, nodes_needed, smallest_node
from skyrl_core.placement.roles import Roles, is_loopback, server_roles, training_roles
from skyrl_core.redaction import holds_a_secret


class Job[P: (Slurm, Kubernetes)](BaseModel):
    """A job as its scheduler runs it. `job.json` holds these fields."""

    format_version: Literal[1] = 1
    folder: Path
    name: str
    profile: P
    nodes: int
    gpus: int
    """The GPUs of each node."""
    links: int
    """The most jobs in its chain, each of which resumes the one before."""
    program: str
    checkpoints: Path
    starts_anew: bool
    """The first link refuses a folder that holds a run."""
    loopback: bool
    """Nothing outside its one node must reach the job."""

    @property
    def config_file(self) -> Path:
        """The resolved config that the job's program reads."""
        return self.folder / "config.yaml"

    @property
    def trains(self) -> bool:
        """Whether it is a training run."""
        return self.program == "entrypoints.main"

    @property
    def serves(self) -> bool:
        """Whether it is a Tinker server."""
        return self.program == "entrypoints.serve"

    def write(self, config: Config) -> dict[str, str]:
        """Writes the job's files, and returns the secrets, which the job must get as variables."""
        text, secrets = dump_resolved(config)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.config_file, text.encode())
        write_atomically(self.folder / "job.json", f"{self.model_dump_json(indent=2)}\n".encode())
        return secrets


def read_job(folder: Path) -> Job[Any]:
    """Reads the job that a run's `launch/` folder describes."""
    try:
        return Job.model_validate_json((folder / "job.json").read_bytes()).model_copy(update={"folder": folder})
    except FileNotFoundError:
        raise UserError(f"{folder.parent} holds no launched run. Give the --experiments_dir that it has.") from None
    except ValidationError:
        raise UserError(f"{folder / 'job.json'} is damaged, or from a later release") from None


def sweep_jobs(experiments_dir: Path, sweep: str) -> list[Job[Any]]:
    """Reads the jobs that were launched as runs of this sweep."""
    files = sorted(experiments_dir.glob(f"{glob.escape(sweep)}-*/launch/config.yaml"))
    trainers = {file: yaml.safe_load(file.read_bytes())["config"]["trainer"] for file in files}
    return [read_job(file.parent) for file, trainer in trainers.items() if trainer.get("sweep") == sweep]


def plan_job(
    config: Config, profile: Slurm | Kubernetes, folder: Path, nodes: int | None, restarts: int, *, serves: bool = False
) -> Job[Any]:
    """Sizes the job that the config describes. `nodes` is what the user has asked for, if anything."""
    trainer = config.trainer
    roles = server_roles(config) if serves else training_roles(config)
    size = _size(roles, profile.gpus_per_node, nodes)
    if size.gpus_per_node and nodes in (None, 1) and is_meant_for_one_gpu(config, roles):
        size = _Size(nodes=1, gpus_per_node=1)
    if serves:
        program = "entrypoints.serve"
    elif config.check.level != "config":
        program = "entrypoints.check"
    else:
        program = "entrypoints.main"
    if restarts and not serves and trainer.ckpt_interval <= 0:
        raise UserError("--max_restarts needs checkpoints to go on from. Set trainer.ckpt_interval above 0.")
    return Job(
        folder=folder,
        name=str(trainer.run_name),
        profile=_with_variables(profile, config.variables),
        nodes=size.nodes,
        gpus=size.gpus_per_node,
        links=1 if program == "entrypoints.check" else restarts + 1,
        program=program,
        checkpoints=user_path(trainer.ckpt_path or folder.parent / "checkpoints"),
        starts_anew=not serves and trainer.resume_mode in ("none", None),
        loopback=size.nodes == 1 and all(map(is_loopback, roles.server_urls)),
    )


def _with_variables(profile: Slurm | Kubernetes, variables: dict[str, str]) -> Slurm | Kubernetes:
    """Adds the config's variables to the profile's, so that Ray has them too, and the driver before any import.

    Secrets must stay out of the job's files, and a `$NAME` must be expanded only once. The driver sets those.
    """
    plain = {name: value for name, value in variables.items() if "$" not in value and not holds_a_secret(name, value)}
    return profile.model_copy(update={"environment": profile.environment | plain})


class _Size(NamedTuple):
    """The nodes and GPUs that a job asks the scheduler for."""

    nodes: int
    gpus_per_node: int


def _size(roles: Roles, gpus_per_node: int | None, asked_nodes: int | None) -> _Size:
    """Returns what to ask the scheduler for."""
    if gpus_per_node == 0:  # ranks and engines are processes, and any node takes any number
        if asked_nodes and asked_nodes < roles.learner_nodes:
            raise UserError(f"--num_nodes {asked_nodes} is less than policy_num_nodes={roles.learner_nodes}")
        return _Size(asked_nodes or roles.learner_nodes, 0)
    least = smallest_node(roles)
    node_size = gpus_per_node or least
    if node_size < least:
        raise UserError(
            f"The layout does not fit: trainer.placement.policy_num_gpus_per_node or an engine needs {least} GPUs on "
            f"one node, and the cluster's gpus_per_node is {node_size}."
        )
    serving = (0 if roles.colocated else roles.engine_gpus) + roles.scorer_gpus
    if gpus_per_node is None and asked_nodes == 1 and roles.learner_nodes == 1:
        node_size = roles.ranks + serving  # the profile does not say, so the node is taken to be that large
    if node_size == asked_nodes == 1 and roles.can_share_one_gpu:
        return _Size(1, 1)  # the rank and the engine share it
    nodes = nodes_needed(roles, node_size)
    if asked_nodes not in (None, nodes):
        raise UserError(
            f"--num_nodes {asked_nodes} does not fit: {roles.ranks} learner and {serving} engine GPU(s) take {nodes} "
            f"node(s) of {node_size}. Leave it out, or change generator.num_inference_engines or cluster.gpus_per_node."
        )
    if not serving:
        return _Size(nodes, roles.ranks_per_node)
    return _Size(nodes, roles.ranks + serving if nodes == 1 else node_size)


def python_command(profile: Slurm) -> list[str]:
    """Returns the Python of Ray and the driver. Their supervisor stays outside a container, where srun and ssh are."""
    if not (container := profile.apptainer):
        return [sys.executable]
    options = [os.path.expandvars(option) for option in container.options]
    return ["apptainer", "exec", *options, container.image, container.python]


def call(command: Sequence[str], *, timeout: float = 120, stdin: str = "", **options: Any) -> str:
    """Runs a scheduler's client, and returns what it printed."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout, **options)
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on PATH. --dry_run needs no cluster.") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{command[0]} gave no answer within {timeout:g} s") from None
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout

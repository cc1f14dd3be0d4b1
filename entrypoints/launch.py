"""Checks a config, and queues it on SLURM or deploys it to Kubernetes. See docs/scaling.md#slurm-and-kubernetes."""

import argparse
import os
import re
import shlex
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from entrypoints._command import as_program
from skyrl_core.errors import RunError, UserError

if TYPE_CHECKING:
    from skyrl_core.cluster.job import Job
    from skyrl_core.cluster.profile import Kubernetes, Slurm
    from skyrl_core.config.schema import Config
    from skyrl_core.models.source import ModelSource

_KEYS = {
    "rl_config": "rl_config",
    "model_path": "trainer.policy.model.path",
    "train_data": "data.train_data",
    "val_data": "data.val_data",
    "job_name": "trainer.run_name",
    "experiments_dir": "experiments_dir",
    "time_limit": "cluster.time_limit",
}
_MAX_RESTARTS = 100


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("skyrl-core launch", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="settings, +recipe=NAME, or cluster.KEY=VALUE; these win")
    add("--cluster", default="slurm", help="slurm (the default), gh200_offline, kubernetes, or a profile's file")
    add("--rl_config", metavar="FILE", help="a SkyRL-style recipe file")
    add("--model_path", metavar="MODEL", help="a folder or a Hub id")
    add("--train_data", metavar="TASKS", help="""a folder or a Hub id, or a list such as '["a", "b"]'""")
    add("--val_data", metavar="TASKS", help="the same, for evaluation")
    add("--job_name", metavar="NAME", help="the run's name; a run of that name is resumed")
    add("--experiments_dir", metavar="FOLDER", help="the folder that holds runs")
    add("--num_nodes", type=int, metavar="N", help="follows from the config, and is refused if it does not fit")
    add("--time_limit", metavar="HH:MM:SS", help="of each link")
    add("--max_restarts", type=int, default=0, metavar="K", help="queue K further links, which resume the run")
    add("--skyrl_override", action="append", default=[], metavar="KEY=VALUE", help="a setting; may be repeated")
    add("-m", "--multirun", action="store_true", help="a job for each combination of values, as in trainer.seed=1,2")
    add("--serve", action="store_true", help="start the Tinker server, and not a training run")
    add("--replace", action="store_true", help="on Kubernetes, remove a running job of this name without a checkpoint")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--dry_run", action="store_true", help="write the files, and fetch and submit nothing")
    action("--status", metavar="NAME", help="show a run's chain, or those of a sweep")
    action("--cancel", metavar="NAME", help="end a run's chain, or those of a sweep")
    options = parser.parse_intermixed_args(arguments)
    if not 0 <= options.max_restarts <= _MAX_RESTARTS:
        parser.error(f"--max_restarts must be from 0 to {_MAX_RESTARTS}")
    if options.num_nodes is not None and options.num_nodes < 1:
        parser.error("--num_nodes must be 1 or more")
    if options.multirun and options.serve:
        parser.error("--multirun is for runs, and not for --serve")
    if empty := [flag for flag, value in vars(options).items() if value == ""]:  # as an unset shell variable gives
        parser.error(f"--{empty[0]} is empty")
    return options


def _settings(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Turns the flags into overrides, and returns those of the config and those of the cluster's profile."""
    settings = []
    for flag, key in _KEYS.items():
        if (value := getattr(options, flag)) is not None:
            is_one_source = flag.endswith("_data") and not value.startswith("[")
            settings.append(f"{key}=['{value.replace("'", "\\'")}']" if is_one_source else f"{key}={value}")
    settings += [re.sub(r"^\++(?=cluster\.)", "", text) for text in [*options.skyrl_override, *options.overrides]]
    profile = [setting.removeprefix("cluster.") for setting in settings if setting.startswith("cluster.")]
    return [setting for setting in settings if not setting.startswith("cluster.")], profile


def _launch(options: argparse.Namespace) -> None:
    from skyrl_core.cluster.profile import load_profile
    from skyrl_core.config.base import user_path
    from skyrl_core.config.load import load_config
    from skyrl_core.config.sweep import plan_sweep

    settings, profile_settings = _settings(options)
    if options.multirun:
        configs = [run.config for run in plan_sweep(settings).runs]
    else:
        configs = [load_config(settings, "tinker" if options.serve else "quickstart")]
    if name := options.status or options.cancel:
        _show_or_cancel(user_path(configs[0].experiments_dir), name, cancels=bool(options.cancel))
        return
    profile = load_profile(options.cluster, profile_settings)
    if options.replace and profile.scheduler == "slurm":
        raise UserError("--replace is for Kubernetes. On SLURM, --cancel ends a run with a checkpoint.")
    jobs = [_plan(config, profile, options) for config in configs]  # all must fit before any is submitted
    if options.multirun:
        _start_sweep(jobs, configs, options)
    else:
        _start(jobs[0], configs[0], options)


def _show_or_cancel(experiments: Path, name: str, *, cancels: bool) -> None:
    from skyrl_core.cluster import kubernetes, slurm
    from skyrl_core.cluster.job import read_job, sweep_jobs

    own_folder = (experiments / name).resolve() / "launch"
    of_sweep = [] if own_folder.exists() else sweep_jobs(experiments, name)
    for job in of_sweep or [read_job(own_folder)]:
        if of_sweep:
            print(f"== {job.name}")
        scheduler = slurm if job.profile.scheduler == "slurm" else kubernetes
        print(scheduler.cancel(job) if cancels else scheduler.status(job))


def _plan(config: "Config", profile: "Slurm | Kubernetes", options: argparse.Namespace) -> "Job[Any]":
    from skyrl_core.cluster.job import plan_job
    from skyrl_core.cluster.memory import job_report
    from skyrl_core.config.base import user_path
    from skyrl_core.tinker.settings import check_server_settings, server_run_name

    if options.serve:
        check_server_settings(config)
        config.trainer.run_name = server_run_name(config)
    config.trainer.run_name = config.trainer.run_name or time.strftime("run-%Y%m%d-%H%M%S")
    run_dir = (user_path(config.experiments_dir) / config.trainer.run_name).resolve()
    # A dry run must not change the files of a chain that is in the queue.
    folder = run_dir / ("dry_run" if options.dry_run else "launch")
    job = plan_job(config, profile, folder, options.num_nodes, options.max_restarts, serves=options.serve)
    job_report(job, config)  # it may refuse
    return job


def _start(job: "Job[Any]", config: "Config", options: argparse.Namespace) -> None:
    from skyrl_core.checks.config_report import config_report
    from skyrl_core.cluster import kubernetes
    from skyrl_core.cluster.memory import job_report
    from skyrl_core.config.base import user_path
    from skyrl_core.placement.layout import describe_layout
    from skyrl_core.placement.roles import server_roles
    from skyrl_core.tinker.settings import server_notices

    experiments = user_path(config.experiments_dir)
    if job.serves:
        _check_access(job, config)
        print(*describe_layout(config, server_roles(config)), *server_notices(config), sep="\n")
    else:
        print(config_report(config))
    if memory := job_report(job, config):
        print(memory)
    print(f"Job: {job.nodes} node(s) x {job.gpus} GPU(s), in up to {job.links} link(s)", flush=True)
    if job.profile.scheduler == "kubernetes":
        kubernetes.launch(job, config, dry_run=options.dry_run, replaces=options.replace)
    else:
        config.experiments_dir = str(experiments)
        _queue(job, config, options.dry_run)
    if not options.dry_run and (job.folder / "job.json").exists():
        where = shlex.join([job.name, "--experiments_dir", str(experiments)])
        print(f"Follow it with: skyrl-core launch --status {where}")


def _start_sweep(jobs: Sequence["Job[Any]"], configs: Sequence["Config"], options: argparse.Namespace) -> None:
    """Starts each job that can be. One that is refused, as when it is in the queue already, spares the others."""
    refusals = []
    for job, config in zip(jobs, configs, strict=True):
        print(f"== {job.name}")
        try:
            _start(job, config, options)
        except UserError as error:
            refusals.append(f"{job.name}: {error}")
    sweep = configs[0].trainer.sweep
    print(f"The sweep is {sweep}. As each run ends, it renews {sweep}.html beside the runs' folders.")
    if refusals:
        raise UserError("\n".join([f"{len(refusals)} of {len(jobs)} runs were not submitted", *refusals]))


def _check_access(job: "Job[Any]", config: "Config") -> None:
    from skyrl_core.tinker.access import KEYS_VARIABLE, Access, is_loopback_host

    if job.profile.scheduler == "slurm":
        Access(config.server.host)  # the job inherits the keys
    elif not config.server.port:
        raise UserError("On Kubernetes, server.port cannot be 0")
    elif not (is_loopback_host(config.server.host) or job.profile.secrets):
        raise UserError(
            f"server.host={config.server.host} needs API keys: a Secret in cluster.secrets with {KEYS_VARIABLE}"
        )


def _queue(job: "Job[Slurm]", config: "Config", dry_run: bool) -> None:
    from skyrl_core.cluster import slurm
    from skyrl_core.cluster.resources import takes_whole_nodes
    from skyrl_core.config.base import user_path

    profile = job.profile
    if profile.proxy:
        profile.proxy.ssh_host = profile.proxy.ssh_host or socket.gethostname()
    if profile.apptainer:
        profile.apptainer.image = str(user_path(os.path.expandvars(profile.apptainer.image)))
    slurm.batch_script(job)  # it may refuse, and nothing is written yet
    if dry_run:
        job.write(config)
        if not takes_whole_nodes(job):
            print("The job may share a node. Its part of the node's CPUs and memory is added when it is submitted.")
        print(f"Dry run: nothing was fetched or submitted. The script is {slurm.write_script(job)}")
        return
    if profile.apptainer and not os.path.exists(profile.apptainer.image):
        raise UserError(f"cluster.apptainer.image: {profile.apptainer.image} does not exist")
    if ids := slurm.queued(job.folder):
        raise UserError(f"{job.name} is in the queue already, as {', '.join(ids)}. Wait, or end it with --cancel.")
    if _prepare(job, config):
        print(f"Submitted {', '.join(slurm.submit(job, job.write(config)))}. The logs go to {job.folder}")


def _prepare(job: "Job[Any]", config: "Config") -> bool:
    """Does what needs the internet, and finds what mistakes it can. Returns whether there is work to submit."""
    # Before the clients are imported: they must fill the cache, and the account, that the job will read.
    for name, value in job.profile.environment.items():
        if name.startswith(("HF_", "DAYTONA_", "XDG_CACHE_HOME")) and not name.endswith("_OFFLINE"):
            os.environ[name] = os.path.expandvars(value)
    from skyrl_core.cluster.memory import job_report
    from skyrl_core.jobs.run import load_inputs
    from skyrl_core.revisions import pinned
    from skyrl_core.storage.run_folder import RunFolder
    from skyrl_core.tinker.job import server_needs
    from skyrl_core.tracking.progress import Progress
    from skyrl_core.training.resume import is_finished, pinned_revisions, refuse_other_run

    shown = job_report(job, config)

    def announce(model: "ModelSource") -> None:
        print(f"Model: {model.folder}", flush=True)
        if (memory := job_report(job, config, model)) != shown:  # its files may have come only now
            print(memory, flush=True)

    if job.serves:
        announce(server_needs(config).model)
        return True
    folder = RunFolder(config, resumes=not job.starts_anew) if job.trains else None
    # With progress, since images may have to be built.
    with pinned(pinned_revisions(folder) if folder else {}), Progress(config.trainer.log_level):
        inputs = load_inputs(config)
    if folder and is_finished(folder):
        refuse_other_run(config, folder, inputs.model, inputs.train, inputs.val)
        print(f"The run in {job.folder.parent} is complete, so nothing is submitted")
        return False
    print(inputs.describe())
    announce(inputs.model)
    return True


def main(arguments: Sequence[str]) -> int:
    """Launches, shows or cancels a job, and returns the exit status."""
    options = _parse(arguments)
    try:
        _launch(options)
    except (UserError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    as_program(main)

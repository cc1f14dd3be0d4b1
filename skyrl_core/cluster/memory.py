"""Predicts a job's memory on the nodes that a cluster profile describes."""

import os
from dataclasses import replace

from skyrl_core.checks.memory_report import memory_report, stated_hardware
from skyrl_core.cluster.job import Job
from skyrl_core.cluster.profile import Kubernetes, Slurm, host_memory_gb
from skyrl_core.config.schema import Config
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.roles import Roles, server_roles, training_roles


def profile_report(
    config: Config, roles: Roles, profile: Slurm | Kubernetes, model: ModelSource | None = None, *, shares_gpus: bool
) -> str:
    """Returns the section on memory, which is empty without GPUs, or raises `UserError` if the roles cannot fit."""
    if profile.gpus_per_node == 0:
        return ""
    hardware = stated_hardware(
        config, shares_gpus=shares_gpus, gpu_memory_gb=profile.gpu_memory_gb, host_memory_gb=host_memory_gb(profile)
    )
    hardware = replace(hardware, gpus_per_node=profile.gpus_per_node)
    return memory_report(config, roles, hardware, model, {**os.environ, **profile.environment})


def job_report(job: Job, config: Config, model: ModelSource | None = None) -> str:
    """Returns the same for a job that has been sized."""
    roles = server_roles(config) if job.serves else training_roles(config)
    shares_gpus = roles.colocated or (roles.can_share_one_gpu and job.nodes == job.gpus == 1)
    return profile_report(config, roles, job.profile, model, shares_gpus=shares_gpus)

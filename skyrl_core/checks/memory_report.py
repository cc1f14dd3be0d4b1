"""The section on memory that `check` and `launch` print, before there is a cluster to look at."""

import os
from collections.abc import Mapping
from functools import partial

from skyrl_core.config.schema import Config
from skyrl_core.memory.shape import UnknownShapeError
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.forecast import GIB, Hardware
from skyrl_core.placement.memory_check import check_memory
from skyrl_core.placement.roles import Roles
from skyrl_core.placement.shapes import find_shape, loaded_shapes, named_shapes


def stated_hardware(
    config: Config, *, shares_gpus: bool, gpu_memory_gb: float | None = None, host_memory_gb: float | None = None
) -> Hardware:
    """Returns the sizes under `check`, or else these of a profile. An 80 GB GPU has 80 GiB, as all memory is sold."""
    gpu = config.check.gpu_memory_gb or gpu_memory_gb
    host = config.check.host_memory_gb or host_memory_gb
    return Hardware(gpu_bytes=gpu and gpu * GIB, host_bytes=host and host * GIB, shares_gpus=shares_gpus)


def memory_report(
    config: Config,
    roles: Roles,
    hardware: Hardware,
    model: ModelSource | None = None,
    variables: Mapping[str, str] = os.environ,
) -> str:
    """Returns the section, or raises `UserError` if the job cannot fit.

    Without `model`, it asks the Hub for a missing config.json, but only if there is a size of memory to compare with.
    """
    if config.device == "cpu":
        return ""
    find = partial(find_shape, variables=variables, asks_hub=bool(hardware.gpu_bytes or hardware.host_bytes))
    try:
        shapes = loaded_shapes(model) if model else named_shapes(config, roles, find)
    except UnknownShapeError as error:
        lines = [f"It was not checked: {error}"]
    else:
        check = check_memory(config, roles, shapes, hardware)
        lines = [*check.lines, *(f"Warning: {line}" for line in check.warnings[:-1]), *check.warnings[-1:]]
        if hardware.gpu_bytes is None:
            lines.append("Give check.gpu_memory_gb to learn whether this fits")
    return "Memory on GPUs, as predicted\n" + "".join(f"  {line}\n" for line in lines)

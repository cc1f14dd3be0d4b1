"""The environment variables that a recipe sets, and the `container` section in which the original stack keeps some."""

import os
from typing import Annotated

from pydantic import ConfigDict, Field

from skyrl_core.config import libraries
from skyrl_core.config.base import Section
from skyrl_core.config.markers import NeverUsed, UnusedEntriesIf, UsedDespite

# Apptainer hands a variable with one of these prefixes into its container, under the rest of its name.
_INTO_CONTAINER = ("APPTAINERENV_", "SINGULARITYENV_")
_SEARCH_PATHS = {
    "PATH",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "LIBRARY_PATH",
    "CPATH",
    "CUDA_HOME",
    "TRITON_LIBCUDA_PATH",
}
_SET_BY_THE_RUN = {"HOME", "CUDA_VISIBLE_DEVICES", "RAY_ADDRESS", "VLLM_HOST_IP"}


def _plain_name(name: str) -> str:
    return name.partition("_")[2] if name.startswith(_INTO_CONTAINER) else name


def why_not_set(written_name: str) -> str | None:
    """Returns the reason for which a recipe's variable is left out, if it is."""
    name = _plain_name(written_name)
    if name in _SEARCH_PATHS:
        return "a recipe's search paths lead into the original stack's image; export yours, or use cluster.environment"
    if name in _SET_BY_THE_RUN:
        return "the run sets it for each process"
    if name.startswith(("SKYRL_", "EPDIAG")) and not name.startswith("SKYRL_CORE_"):
        return "only the original stack reads it"
    if name.startswith("VLLM_") and name not in libraries.vllm_variables():
        return "the installed vLLM does not read it"
    return None


_Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Value = Annotated[str, Field(pattern=r"^[^\x00]*$")] | bool | int | float | None
Variables = Annotated[dict[_Name, _Value], UnusedEntriesIf(why_not_set)]

HOLDS_ORIGINAL_STACK = NeverUsed("that image holds the original stack; cluster.apptainer names one with ours")


class Container(Section):
    """The Apptainer container of the original stack. Only its variables carry over."""

    model_config = ConfigDict(extra="allow")

    sif: str | None = None
    extra_env: Annotated[Variables, UsedDespite(HOLDS_ORIGINAL_STACK)] = {}
    """These variables are set like those of the top-level `extra_env`, whose value wins where both name one."""


def as_text(*sections: dict[str, _Value]) -> dict[str, str]:
    """Returns the variables that act, with a `$NAME` in their values as it was written. A later section wins."""
    return {
        _plain_name(name): str(int(value) if isinstance(value, bool) else value)
        for section in sections
        for name, value in section.items()
        if value is not None and not why_not_set(name)
    }


def export(variables: dict[str, str]) -> None:
    """Sets the variables in this process, with each `$NAME` expanded."""
    for name, value in variables.items():
        os.environ[name] = os.path.expandvars(value)

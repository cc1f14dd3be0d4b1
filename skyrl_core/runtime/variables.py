"""The environment variables that an actor's process starts with."""

import os
import sys
from pathlib import Path

from skyrl_core.inference.cpu import MOST_THREADS_VARIABLE
from skyrl_core.placement.layout import Layout
from skyrl_core.process import NO_CONNECTION_CAP, stop_phoning_home

# Every step takes its tensors' memory anew, and fresh pages can cost as much as the arithmetic. So on a CPU, malloc
# has one heap of huge pages, and keeps what is freed.
_MALLOC = {"hugetlb": 1, "arena_max": 1, "mmap_max": 0, "trim_threshold": 2**40}


def shared_variables() -> dict[str, str]:
    """Returns the variables that every actor has."""
    return stop_phoning_home() | {
        "HOME": os.path.expanduser("~"),  # a private Ray runs under another one
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),  # for a user's own environment
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # vLLM looks for ninja there
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUTF8": "1",  # some libraries read tasks in the locale's encoding
        # Ray would give an actor uvloop, which has aborted under the churn of sandboxes' sockets.
        "RAY_USE_UVLOOP": "0",
        **NO_CONNECTION_CAP,
        # The gateway is on loopback, and a proxy could not reach it.
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
    }


def cpu_variables(*, holds_a_model: bool) -> dict[str, str]:
    """Returns what an actor on CPUs needs before its libraries are loaded, whatever the layout."""
    # A thread that spins for long starves other actors, and one that sleeps at once is slow to wake.
    variables = {"GOMP_SPINCOUNT": "20000"}
    if holds_a_model:
        variables["CUDA_VISIBLE_DEVICES"] = "-1"  # Ray hides no GPU from an actor that asks for none
    if holds_a_model and "GLIBC_TUNABLES" not in os.environ:
        variables["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())
    return variables


def actor_variables(layout: Layout, *, peers: int, holds_a_model: bool) -> dict[str, str]:
    """Returns the variables of one actor. `peers` actors of its kind divide a node's cores between them."""
    variables = shared_variables()
    if layout.single_node and holds_a_model:
        # torch asks the name server about loopback's IPv6 form, for a log line. These actors need no DNS.
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
    if layout.device == "cpu":
        variables |= cpu_variables(holds_a_model=holds_a_model)
        variables["OMP_NUM_THREADS"] = str(max(1, layout.cpus_per_node // peers))
        variables[MOST_THREADS_VARIABLE] = str((layout.cpus_per_node + layout.spare_cpus) // peers)
    return variables


def rank_variables(layout: Layout) -> dict[str, str]:
    """Returns the variables of one learner rank."""
    peers = layout.roles.ranks_per_node
    variables = actor_variables(layout, peers=peers, holds_a_model=True)
    if layout.device == "cuda":
        # Ray would leave it one thread, for loading the model and for an offloaded optimiser.
        variables["OMP_NUM_THREADS"] = str(max(1, layout.cpus_per_node // peers))
        # Every micro-batch has another length, which fragments segments of a fixed size.
        given = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
        variables["PYTORCH_ALLOC_CONF"] = given or "expandable_segments:True"
    return variables

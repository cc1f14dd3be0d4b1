"""The driver's end of the fork server: whether a job has one, what it imports, and how long it lives."""

import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from skyrl_core.config.schema import Config
from skyrl_core.inference import cpu
from skyrl_core.placement.gpus import survey_gpus
from skyrl_core.runtime.forks import SWITCH, launcher
from skyrl_core.runtime.ray_cluster import new_cluster_variables, ray_folder
from skyrl_core.runtime.variables import cpu_variables, shared_variables

ACTOR_MODULES = (
    "ray",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
    "skyrl_core.runtime.fleet",
)
ENGINE_MODULES = (
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.renderers.hf",
    "vllm.model_executor.layers.quantization.online.base",
    "skyrl_core.inference.cpu.worker",
)


@contextmanager
def actor_launcher(config: Config, *, with_engines: bool) -> Iterator[Path | None]:
    """Begins the actors' imports, and yields the program to start actors with, or None if that is plain Python."""
    if not forks_actors(config):
        yield None
        return
    modules = [*ACTOR_MODULES, *(ENGINE_MODULES if with_engines else ())]
    with fork_server(modules, server_variables()) as program:
        yield program


def forks_actors(config: Config) -> bool:
    """Says whether the job is sure to run on this machine's CPUs. CUDA does not survive a fork."""
    if os.environ.get(SWITCH) == "0" or os.environ.get("RAY_ADDRESS") or sys.platform != "linux":
        return False
    return config.device == "cpu" or (config.device == "auto" and survey_gpus().driver_cuda is None)


def server_variables() -> dict[str, str]:
    """Returns the variables under which the actors' libraries are imported."""
    of_cluster = new_cluster_variables(loopback=True)
    del of_cluster["RAY_AUTH_TOKEN"]  # a fork gets the real one
    of_actors = shared_variables() | cpu_variables(holds_a_model=True) | cpu.ENVIRONMENT
    return os.environ | of_cluster | of_actors | {"OMP_NUM_THREADS": "1"}  # so that no import starts a pool of threads


@contextmanager
def fork_server(modules: Sequence[str], variables: Mapping[str, str]) -> Iterator[Path | None]:
    """Starts a server that imports the modules, and yields its launcher at once, or None if that cannot be run."""
    with ray_folder() as folder:  # nobody else may reach the socket
        address = f"{folder}/forks"
        program = Path(folder, "python")
        program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", launcher.__file__, address])} "$@"\n')
        program.chmod(0o700)
        if not os.access(program, os.X_OK):  # a noexec mount
            yield None
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            arguments = [str(listener.fileno()), str(program), *modules]
            # If an import fails, the launchers run plain Python, and the actor that needs the module reports it.
            server = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.server", *arguments],
                env=variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        with server:
            try:
                yield program
            finally:
                server.kill()

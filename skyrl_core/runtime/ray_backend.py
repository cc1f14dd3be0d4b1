"""The back end that runs each actor in a Ray process. `ray_cluster` imports it, once Ray is set up."""

import asyncio
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from skyrl_core.errors import UserError
from skyrl_core.placement.gpus import GpuSurvey, survey_gpus
from skyrl_core.placement.layout import Node
from skyrl_core.runtime.backend import ActorDiedError, ActorOptions, ActorProcess, ActorRaisedError, Packing

# Ray's default of 1,000 calls would be a hidden cap on trials, and would queue a sync behind them.
_UNLIMITED_CALLS = 1_000_000
# A bundle must hold something. Actors reserve no whole CPUs, so that a laptop can run more of them than it has cores.
_TOKEN_CPU = 0.001
_INSPECTION_SEC = 300


@dataclass(frozen=True)
class RayProcess:
    """The `ActorProcess` of a Ray actor."""

    log_file: Path

    def address(self) -> str:
        """Returns the address of the actor's node."""
        return ray.util.get_node_ip_address()

    def node_id(self) -> str:
        """Returns Ray's id of the actor's node."""
        return ray.get_runtime_context().get_node_id()


@dataclass(frozen=True)
class RayHandle:
    """The `ActorHandle` of a Ray actor. It turns Ray's errors into ours."""

    native: Any

    async def call(
        self, method: str, arguments: Sequence[Any], keywords: Mapping[str, Any], *, abortable: bool = False
    ) -> Any:
        """Calls a method and returns its answer, or raises `ActorRaisedError` or `ActorDiedError`."""
        try:
            pending = getattr(self.native, method).remote(*arguments, **keywords)
            return await pending
        except asyncio.CancelledError:
            if abortable:
                ray.cancel(pending)
            raise
        except ray.exceptions.RayTaskError as error:
            raise ActorRaisedError(error.cause) from error
        except ray.exceptions.RayError as error:
            raise ActorDiedError(_last_line(error)[:300]) from error

    def send(self, method: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Starts a method, and never waits for it."""
        getattr(self.native, method).remote(*arguments, **keywords)

    def kill(self) -> None:
        """Ends the actor at once."""
        ray.kill(self.native)


class RayBackend:
    """The `ActorBackend` of the Ray cluster that this process has joined."""

    def __init__(self, logs: Path | None = None, *, uses_gpus: bool = True, launcher: Path | None = None) -> None:
        self.logs = logs
        self._uses_gpus = uses_gpus
        self._interpreter = {"py_executable": shlex.quote(str(launcher))} if launcher else {}
        self._placement_groups: list[Any] = []

    def nodes(self, shared_paths: Sequence[str]) -> list[Node]:
        """Inspects every live node, and raises `UserError` if one lacks our code, these paths or usable GPUs."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        is_private = self.logs is not None  # then its one node is this machine, and a worker need not be started
        inspections = [_inspect_node(shared_paths)] if is_private else _inspect_remotely(alive, shared_paths)
        nodes = []
        for node, inspection in zip(alive, inspections, strict=True):
            if inspection.missing_paths:
                raise UserError(f"Node {node['NodeManagerHostname']} cannot see {', '.join(inspection.missing_paths)}")
            resources = node["Resources"]
            gpus = int(resources.get("GPU", 0)) if self._uses_gpus else 0
            if reason := inspection.survey.why_unusable(gpus):
                name = node["NodeManagerHostname"]
                raise UserError(f"The GPUs of node {name} cannot be used: {reason}, or set device=cpu.")
            nodes.append(
                Node(
                    cpus=int(resources.get("CPU", 0)),
                    gpus=gpus,
                    memory_bytes=int(resources.get("memory", 0)),
                    gpu_sizes=inspection.survey.memory_sizes,
                )
            )
        return nodes

    async def reserve(self, gpus: Sequence[int], packing: Packing) -> Sequence[object]:
        """Waits for a placement group with a bundle for each count of GPUs, and returns their places."""
        bundles = [{"CPU": _TOKEN_CPU, "GPU": count} if count else {"CPU": _TOKEN_CPU} for count in gpus]
        group = ray.util.placement_group(bundles, packing)
        self._placement_groups.append(group)
        await group.ready()
        return [PlacementGroupSchedulingStrategy(group, index) for index in range(len(bundles))]

    def release(self) -> None:
        """Removes the placement groups that `reserve` has made."""
        while self._placement_groups:
            ray.util.remove_placement_group(self._placement_groups.pop())

    def spawn[**P](
        self, options: ActorOptions, kind: Callable[Concatenate[ActorProcess, P], object], *args: P.args, **kw: P.kwargs
    ) -> RayHandle:
        """Starts an actor of this kind. Without a place or a preferred node, Ray spreads it."""
        strategy = options.place or "SPREAD"
        if options.preferred_node:
            strategy = NodeAffinitySchedulingStrategy(options.preferred_node, soft=True)
        concurrency = {"max_concurrency": _UNLIMITED_CALLS} if options.concurrent else {}
        actor_class = ray.remote(kind).options(
            num_cpus=0,
            num_gpus=options.gpus,
            scheduling_strategy=strategy,
            runtime_env={"env_vars": dict(options.variables), **self._interpreter},
            **concurrency,
        )
        return RayHandle(actor_class.remote(RayProcess(options.log_file), *args, **kw))


class _Inspection(NamedTuple):
    """What `_inspect_node` has found on one node."""

    missing_paths: list[str]
    survey: GpuSurvey


def _inspect_node(shared_paths: Sequence[str]) -> _Inspection:
    """Runs on a node, and finds the paths that it lacks and what GPUs it has."""
    return _Inspection([path for path in shared_paths if not os.path.exists(path)], survey_gpus())


def _inspect_remotely(nodes: Sequence[Mapping[str, Any]], shared_paths: Sequence[str]) -> list[_Inspection]:
    inspect = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_inspect_node)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    try:
        calls = [inspect.options(scheduling_strategy=place).remote(shared_paths) for place in places]
        return ray.get(calls, timeout=_INSPECTION_SEC)
    except ray.exceptions.RayError as error:
        raise UserError(f"A Ray node cannot run our code: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]

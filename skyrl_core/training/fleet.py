"""The actors of a run: placing them, calling them within a deadline, and ending them."""

import asyncio
import logging
import os
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from skyrl_core.config.schema import Config
from skyrl_core.errors import ActorLostError, RunError
from skyrl_core.inference.engine import Engine, EngineSettings
from skyrl_core.inference.remote import RemoteEngine
from skyrl_core.process import stop_phoning_home
from skyrl_core.training.layout import Layout
from skyrl_core.training.model_source import ModelSource
from skyrl_core.training.rank_actor import RankActor
from skyrl_core.training.worker_actor import WorkerActor

logger = logging.getLogger(__name__)

# Ray's default of 1,000 calls would be a hidden cap on trials, and would queue a sync behind them.
_UNLIMITED_CALLS = 1_000_000
# A bundle must hold something. Actors reserve no whole CPUs, so that a laptop can run more of them than it has cores.
_TOKEN_CPU = 0.001
_CLOSE_SEC = 15
_LOST_PEER = re.compile(r"gloo|NCCL|Dist(Network|Backend)Error|Actor\w+Error|EngineDeadError|by peer")
_PASSED_TO_VLLM = {
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "enforce_eager",
}


class EngineActor(Engine):
    def __init__(self, settings: EngineSettings, log_file: Path) -> None:
        super().__init__(settings, ray.util.get_node_ip_address(), log_file)


class Fleet:
    def __init__(self, config: Config, model: ModelSource, layout: Layout, run_dir: Path) -> None:
        self._config, self._model, self.layout, self._run_dir = config, model, layout, run_dir
        self._names: dict[Any, str] = {}
        self._placement_groups: list[Any] = []
        self.ranks: list[Any] = []
        self.engines: list[Any] = []
        self.workers: list[Any] = []

    async def start(self) -> None:
        await self._place()
        workers = [
            self.call(worker, "start", self._config, self._run_dir, index, self._model, self.engines)
            for index, worker in enumerate(self.workers)
        ]
        await asyncio.gather(self._load_models(), *workers)
        if self._config.generator.enable_http_endpoint:
            file = self._run_dir / "endpoint.json"
            url = await self.call(self.workers[0], "open_endpoint", not self.layout.single_node, file)
            logger.info("The policy is served at %s, with the key in %s", url, file)

    async def _load_models(self) -> None:
        if self.layout.shares_gpus:
            # vLLM sizes its cache by watching the GPU's free memory, which a loading learner would disturb.
            await self._start_ranks()
            devices = batched(await self.call_all(self.ranks, "visible_gpu"), self.layout.engine_size)
            await asyncio.gather(*(self.call(engine, "start", list(next(devices))) for engine in self.engines))
        else:
            await asyncio.gather(self._start_ranks(), self.call_all(self.engines, "start"))

    async def _start_ranks(self) -> None:
        if self.ranks:
            await self.call_all(self.ranks, "start", *await self.call(self.ranks[0], "open_rendezvous"))

    async def call(self, actor: Any, method: str, *arguments: Any) -> Any:
        """A failure names the actor and its log."""
        try:
            return await getattr(actor, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            name = self._names[actor]
            if isinstance(error, ray.exceptions.RayTaskError):
                what = f"failed in {method}: {type(error.cause).__name__}: {error.cause}"
            else:
                what = f"died: {str(error).strip().splitlines()[-1][:300]}"
            # An engine raises when its model's process has died, and a rank when a peer has.
            lost = not isinstance(error, ray.exceptions.RayTaskError) or actor in self.engines
            lost = lost or _LOST_PEER.search(what) is not None
            raise (ActorLostError if lost else RunError)(f"{name} {what}; see {self._log_file(name)}") from error

    async def call_all(self, actors: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
        return await asyncio.gather(*(self.call(actor, method, *arguments) for actor in actors))

    async def watch(self, on_trials_in_flight: Callable[[int], None]) -> None:
        """Ends, by raising, as soon as any actor has died or hangs, even one that nobody is waiting for."""
        while True:
            loads = await asyncio.gather(*map(self._ping, [*self.workers, *self.engines]))
            on_trials_in_flight(sum(loads[: len(self.workers)]))
            await asyncio.sleep(1)

    async def _ping(self, actor: Any) -> int:
        return await within(self._config, "ping_sec", f"A call to {self._names[actor]}", self.call(actor, "ping"))

    async def watch_ranks(self) -> None:
        """Apart from `watch`, because a rank answers only between its other calls."""
        while True:
            await self.call_all(self.ranks, "ping")
            await asyncio.sleep(5)

    async def stop_trials(self) -> None:
        await self._close(self.workers)

    async def _close(self, actors: Sequence[Any]) -> None:
        with suppress(TimeoutError):
            closing = [self.call(actor, "close") for actor in actors]
            await asyncio.wait_for(asyncio.gather(*closing, return_exceptions=True), _CLOSE_SEC)

    async def close(self) -> None:
        await self.stop_trials()  # first, so that they see a cancellation and not a dead engine
        await self._close(self.engines)
        for actor in self._names:
            ray.kill(actor)
        for group in self._placement_groups:
            ray.util.remove_placement_group(group)

    async def _place(self) -> None:
        config, layout = self._config, self.layout
        per_node, gpus = config.trainer.placement.policy_num_gpus_per_node, int(layout.device == "cuda")
        # Ranks are placed first and a node at a time, so that a shard group stays within a node.
        places = []
        for _ in range(layout.ranks // per_node):
            places += await self._reserve([_bundle(gpus)] * per_node, "STRICT_PACK")
        for rank, place in enumerate(places):
            options = {"scheduling_strategy": place, "num_gpus": gpus}
            arguments = (config, self._model, layout, rank)
            self.ranks.append(self._spawn(RankActor, f"learner-{rank}", per_node, arguments, options))
        await self._place_engines(places)
        for index in range(config.rollout_workers):
            options = {"scheduling_strategy": "SPREAD", "max_concurrency": _UNLIMITED_CALLS}
            self.workers.append(self._spawn(WorkerActor, f"rollout-{index}", layout.cpus_per_node, (), options))

    async def _place_engines(self, rank_places: list[Any]) -> None:
        generator, layout = self._config.generator, self.layout
        count, size, gpus = generator.num_inference_engines, layout.engine_size, 0
        if not generator.run_engines_locally:
            places = ["SPREAD"] * count
        elif layout.shares_gpus:
            places = rank_places[::size]  # Ray gives these GPUs to the ranks, which pass them on
        else:
            gpus = size if layout.device == "cuda" else 0
            places = await self._reserve([_bundle(gpus)] * count, "SPREAD")  # a bundle never spans nodes
        settings = engine_settings(self._config, self._model, layout)
        for index, place in enumerate(places[:count]):
            options = {"scheduling_strategy": place, "num_gpus": gpus, "max_concurrency": _UNLIMITED_CALLS}
            kind: type = EngineActor
            arguments: tuple = (settings,)
            if not generator.run_engines_locally:
                kind, arguments = RemoteEngine, (settings, generator.remote_inference_engine_urls[index])
            self.engines.append(self._spawn(kind, f"engine-{index}", count * size, arguments, options))

    async def _reserve(self, bundles: list[dict[str, float]], strategy: str) -> list[Any]:
        group = ray.util.placement_group(bundles, strategy)
        self._placement_groups.append(group)
        await group.ready()
        return [PlacementGroupSchedulingStrategy(group, index) for index in range(len(bundles))]

    def _spawn(self, kind: type, name: str, peers: int, arguments: tuple, options: dict[str, Any]) -> Any:
        """`peers` actors of this kind divide a node's cores between them."""
        variables = stop_phoning_home() | {
            "HOME": os.path.expanduser("~"),  # a private Ray runs under another one
            "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),  # for a user's own environment
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # vLLM looks for ninja there
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONUTF8": "1",  # Harbor reads tasks in the locale's encoding
            # Ray would give an actor uvloop, which has aborted under the churn of sandboxes' sockets.
            "RAY_USE_UVLOOP": "0",
            # litellm's own cap is 500 connections.
            "AIOHTTP_CONNECTOR_LIMIT": "0",
            "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "0",
            # The gateway is on loopback, and a proxy could not reach it.
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
        }
        if self.layout.single_node and kind in (RankActor, EngineActor):
            # torch asks the name server about loopback's IPv6 form, for a log line. These actors need no DNS.
            variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"}
        if self.layout.device == "cpu":
            # Learner and engines take turns on the same cores, where threads that spin would starve the other.
            variables |= {
                "OMP_NUM_THREADS": str(max(1, self.layout.cpus_per_node // peers)),
                "OMP_WAIT_POLICY": "PASSIVE",
            }
        remote = ray.remote(kind).options(num_cpus=0, runtime_env={"env_vars": variables}, **options)
        actor = remote.remote(*arguments, self._log_file(name))
        self._names[actor] = name
        return actor

    def _log_file(self, name: str) -> Path:
        return self._run_dir / "logs" / f"{name}.log"


def _bundle(gpus: int) -> dict[str, float]:
    return {"CPU": _TOKEN_CPU, "GPU": gpus} if gpus else {"CPU": _TOKEN_CPU}


def engine_settings(config: Config, model: ModelSource, layout: Layout) -> EngineSettings:
    generator = config.generator
    arguments = generator.model_dump(include=_PASSED_TO_VLLM) | (generator.engine_init_kwargs.model_extra or {})
    return EngineSettings(
        model_dir=model.folder,
        device=layout.device,
        dtype=layout.engine_dtype,
        transport=layout.transport,
        context_window=model.context_window,
        records_kept_sets=generator.sampling_params.sampling.records_kept_sets,
        stop_token_ids=model.stop_token_ids,
        vllm_arguments=arguments
        | {"kv_cache_memory_bytes": layout.kv_cache_bytes, "hf_overrides": model.config_overrides},
        size=layout.engine_size,
        exports_to_ray=generator.enable_ray_prometheus_stats,
    )


async def within[T](config: Config, limit: str, what: str, work: Awaitable[T]) -> T:
    """Awaits `work` for at most `trainer.timeouts.<limit>`."""
    seconds = getattr(config.trainer.timeouts, limit)
    try:
        return await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise ActorLostError(f"{what} did not finish within trainer.timeouts.{limit}={seconds:g}") from None

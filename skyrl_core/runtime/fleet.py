"""The actors of a job's roles: where they are placed, and what the workers know of the engines."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Concatenate

from skyrl_core.config.schema import Config
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import Layout
from skyrl_core.placement.roles import LearnerRole, TeacherRole
from skyrl_core.runtime.backend import ActorBackend, ActorHandle, ActorOptions, ActorProcess
from skyrl_core.runtime.clients import ActorClient
from skyrl_core.runtime.deadlines import Deadlines
from skyrl_core.runtime.engine_actor import EngineActor, EngineClient, RemoteEngineActor, engine_settings
from skyrl_core.runtime.gpu_turns import GpuTurns
from skyrl_core.runtime.learner_actor import RankActor
from skyrl_core.runtime.learner_group import LearnerGroup, RankClient
from skyrl_core.runtime.pool import Pool, PoolMember
from skyrl_core.runtime.reference_actor import ReferenceActor, ReferenceGroup, reference_layout
from skyrl_core.runtime.reward_actor import RewardModelActor, RewardModelClient
from skyrl_core.runtime.rollout_actor import WorkerActor, WorkerClient
from skyrl_core.runtime.teacher_actor import (
    TeacherClient,
    TeacherEngineActor,
    TeacherServerActor,
    teacher_engine_settings,
)
from skyrl_core.runtime.variables import actor_variables, rank_variables

logger = logging.getLogger(__name__)

_CLOSE_SEC = 15


class Fleet:
    """The actors of the layout's roles, from `start` to `close`. A role that the job lacks has no members."""

    def __init__(
        self,
        backend: ActorBackend,
        config: Config,
        model: ModelSource,
        layout: Layout,
        run_dir: Path,
        rank_actor: type[RankActor] = RankActor,
    ) -> None:
        self._backend = backend
        self._config = config
        self.model = model
        self._run_dir = run_dir
        self._rank_actor = rank_actor
        self.layout = layout
        self.deadlines = Deadlines.of(config.trainer.timeouts)

        self.learner = LearnerGroup()
        self.engines = self._new_pool(self._spawn_engine, self._start_engine)
        self.turns = GpuTurns(layout, self.learner, self.engines, self.deadlines, self.hold)
        self.engines.turn_to_replace = self.turns.for_new_engine
        self.workers = self._new_pool(self._spawn_worker, self._start_worker)
        self.reward_models = self._new_pool(self._spawn_reward_model, self._start_reward_model)
        self.reference = ReferenceGroup()
        self.teachers: dict[str, Pool[TeacherClient]] = {
            role.name: self._new_pool(partial(self._spawn_teacher, role), self._start_teacher)
            for role in layout.roles.teachers
        }
        self._spawned: list[ActorClient] = []

        self._engine_places: Sequence[object] = []
        self._reward_model_place: object | None = None
        self._teacher_places: dict[str, Sequence[object]] = {}
        self._shared_gpus: list[str] = []
        self._worker_nodes: dict[int, str] = {}
        self._cache_tokens: dict[int, int] = {}  # the size of each engine's KV cache

        self._synced: Sequence[EngineClient] = []
        self._held = False
        self._message_numbers = count()

    async def start(self, learner_state: Path | None = None) -> None:
        """Places and starts every actor within the start-up deadline. The learner loads a checkpoint's state."""
        await self.deadlines.startup.wait("Start-up", self._start(learner_state))

    def pool_supervisors(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the work of healing each pool, for the caller to run as tasks."""
        return [pool.supervise() for pool in [self.engines, *self._pools_without_weights]]

    @property
    def unsynced_engines(self) -> list[EngineClient]:
        """The engines that get no requests until a sync has brought them the current weights."""
        return [engine for engine in self.engines.ready if engine not in self._synced]

    def hold(self) -> None:
        """Tells the workers that a sync has begun, so that its time is not held against their episodes."""
        self._held = True
        self._tell_workers()

    def serve(self, synced: Sequence[EngineClient]) -> None:
        """Tells the workers that the sync has ended, and that these engines have the current weights."""
        self._synced = synced
        self._held = False
        self._tell_workers()

    async def stop_trials(self) -> None:
        """Has the workers cancel their trials, and waits a short while for them to clean up."""
        await _close_all(self.workers.ready)

    async def close(self) -> None:
        """Ends every actor, and gives back their places."""
        await self.stop_trials()  # first, so that they see a cancellation and not a dead engine
        await _close_all([*self.engines.ready, *(actor for pool in self.teachers.values() for actor in pool.ready)])
        for actor in self._spawned:
            actor.kill()
        self._backend.release()

    @property
    def _pools_without_weights(self) -> list[Pool[Any]]:
        """The pools whose actors never get the policy's weights."""
        return [self.workers, self.reward_models, *self.teachers.values()]

    def _tell_workers(self) -> None:
        """Sends the serving actors without waiting, since a worker may hang. The numbers order the messages."""
        serving = self._synced if self.layout.roles.learner else self.engines.ready
        engines = [
            engine.handle if engine and engine in serving else None for engine in self.engines.responsive_by_slot
        ]
        reward_model = next((actor.handle for actor in self.reward_models.ready), None)
        cache_tokens = sum(self._cache_tokens.get(index, 0) for index, engine in enumerate(engines) if engine)
        for worker in self.workers.ready:
            worker.set_engines(next(self._message_numbers), engines, self._held, reward_model, cache_tokens)

    def _new_pool[A: PoolMember](
        self, spawn: Callable[[int], A], start: Callable[[int, A], Awaitable[None]]
    ) -> Pool[A]:
        return Pool(
            spawn=spawn,
            start=start,
            on_change=self._tell_workers,
            deadlines=self.deadlines,
            max_replacements=self._config.trainer.max_restarts,
        )

    async def _start(self, learner_state: Path | None) -> None:
        await self._place()
        pools = self._pools_without_weights
        await asyncio.gather(
            self._load_models(learner_state), self.reference.start(), *(pool.start() for pool in pools)
        )

    async def _place(self) -> None:
        roles = self.layout.roles
        # Ranks are placed first and a node at a time, so that a shard group stays within a node.
        rank_places = await self._reserve_ranks(roles.learner)
        self.learner.ranks = [self._spawn_rank(rank, place) for rank, place in enumerate(rank_places)]
        reference_places = await self._reserve_ranks(roles.reference)
        self.reference.ranks = [self._spawn_reference(rank, place) for rank, place in enumerate(reference_places)]
        # The policy's engines are spread, and could leave no node with room for a larger one.
        await self._place_teachers([role for role in roles.teachers if role.size >= roles.engine_size])
        if self.layout.shares_gpus:
            self._engine_places = rank_places[:: roles.engine_size]  # the ranks get these GPUs, and pass them on
        elif roles.local_engines:
            sizes = [self._gpus(roles.engine_size)] * roles.local_engines
            self._engine_places = await self._backend.reserve(sizes, "SPREAD")
        await self._place_teachers([role for role in roles.teachers if role.size < roles.engine_size])
        if gpus := self._gpus(roles.reward_model_gpus):
            (self._reward_model_place,) = await self._backend.reserve([gpus], "PACK")
        self.reward_models.spawn(1 if roles.reward_model else 0)
        self.engines.spawn(roles.engines.count if roles.engines else 0)
        self.workers.spawn(roles.rollout_workers)

    async def _reserve_ranks(self, role: LearnerRole | None) -> list[object]:
        places: list[object] = []
        if role:
            for _ in range(role.nodes):
                places += await self._backend.reserve([self._gpus(1)] * role.ranks_per_node, "STRICT_PACK")
        return places

    async def _place_teachers(self, roles: Sequence[TeacherRole]) -> None:
        for role in sorted(roles, key=lambda role: -role.size):
            if role.engines:
                sizes = [self._gpus(role.size)] * role.engines
                self._teacher_places[role.name] = await self._backend.reserve(sizes, "PACK")
            self.teachers[role.name].spawn(role.engines or 1)

    async def _load_learner(self, state: Path | None) -> None:
        await self.learner.start()
        if state:
            await self.learner.load(state)

    async def _load_models(self, learner_state: Path | None) -> None:
        if self.layout.shares_gpus:
            # vLLM sizes its cache by watching the GPU's free memory, which a loading learner would disturb.
            await self._load_learner(learner_state)
            await self.turns.make_room()
            self._shared_gpus = await self.learner.visible_gpus()
            await self.engines.start()
        else:
            await asyncio.gather(self._load_learner(learner_state), self.engines.start())

    def _spawn[**P](
        self, options: ActorOptions, kind: Callable[Concatenate[ActorProcess, P], object], *args: P.args, **kw: P.kwargs
    ) -> ActorHandle:
        """Adds the config's variables, which a Ray cluster that was running before the job does not have."""
        of_config = {name: os.environ.get(name, value) for name, value in self._config.variables.items()}
        return self._backend.spawn(replace(options, variables=of_config | dict(options.variables)), kind, *args, **kw)

    def _spawn_rank(self, rank: int, place: object) -> RankClient:
        return self._spawn_sharded(self._rank_actor, "learner", self.layout, rank, place)

    def _spawn_reference(self, rank: int, place: object) -> RankClient:
        return self._spawn_sharded(ReferenceActor, "reference", reference_layout(self.layout), rank, place)

    def _spawn_sharded(self, kind: type[RankActor], name: str, layout: Layout, rank: int, place: object) -> RankClient:
        options = ActorOptions(
            log_file=self._log_file(f"{name}-{rank}"),
            variables=rank_variables(layout),
            gpus=self._gpus(1),
            place=place,
            concurrent=False,
        )
        handle = self._spawn(options, kind, self._config, self.model, layout, rank)
        return self._new_client(RankClient, handle, options)

    def _spawn_teacher(self, role: TeacherRole, index: int) -> TeacherClient:
        log_file = self._log_file(f"teacher-{role.name}-{index}")
        variables = actor_variables(self.layout, peers=role.engines * role.size or 1, holds_a_model=role.engines > 0)
        if role.engines:
            folder = self.model.engine_teachers[role.name]
            settings = teacher_engine_settings(role.teacher, folder, self.model, self.layout)
            place = self._teacher_places[role.name][index]
            options = ActorOptions(log_file, variables, gpus=self._gpus(role.size), place=place)
            handle = self._spawn(options, TeacherEngineActor, settings)
        else:
            options = ActorOptions(log_file, variables)
            handle = self._spawn(options, TeacherServerActor, role.teacher)
        return self._new_client(TeacherClient, handle, options)

    async def _start_teacher(self, index: int, teacher: TeacherClient) -> None:
        await teacher.start()

    def _spawn_engine(self, index: int) -> EngineClient:
        role = self.layout.roles.engines
        assert role, "only a job with engines has slots for them"
        settings = engine_settings(self._config, self.model, self.layout)
        log_file = self._log_file(f"engine-{index}")
        variables = actor_variables(self.layout, peers=role.count * role.size, holds_a_model=role.server_urls is None)
        if role.server_urls is None:
            gpus = 0 if self.layout.shares_gpus else self._gpus(role.size)
            options = ActorOptions(log_file, variables, gpus=gpus, place=self._engine_places[index])
            handle = self._spawn(options, EngineActor, settings)
        else:
            # A server that was lost may take minutes to come back. One that never answered is a mistake.
            patience_sec = self.deadlines.startup.seconds if self._synced else 0
            options = ActorOptions(log_file, variables)
            handle = self._spawn(options, RemoteEngineActor, settings, role.server_urls[index], patience_sec)
        return self._new_client(EngineClient, handle, options)

    async def _start_engine(self, index: int, engine: EngineClient) -> None:
        size = self.layout.roles.engine_size
        if gpus := self._shared_gpus[index * size : (index + 1) * size]:
            cache_tokens = await engine.start_on_gpus(gpus)
        else:
            cache_tokens = await engine.start()
        self._cache_tokens[index] = cache_tokens or 0

    def _spawn_reward_model(self, index: int) -> RewardModelClient:
        options = ActorOptions(
            log_file=self._log_file("reward-model"),
            variables=actor_variables(self.layout, peers=1, holds_a_model=True),
            gpus=self._gpus(self.layout.roles.reward_model_gpus),
            place=self._reward_model_place,
        )
        handle = self._spawn(options, RewardModelActor, self._config.rewards.model)
        return self._new_client(RewardModelClient, handle, options)

    async def _start_reward_model(self, index: int, reward_model: RewardModelClient) -> None:
        assert self.model.reward_folder, "a job with a reward model has fetched it"
        await reward_model.start(self.model.reward_folder)

    def _spawn_worker(self, index: int) -> WorkerClient:
        options = ActorOptions(
            log_file=self._log_file(f"rollout-{index}"),
            variables=actor_variables(self.layout, peers=self.layout.cpus_per_node, holds_a_model=False),
            preferred_node=self._worker_nodes.get(index),  # where its predecessor's containers are
        )
        return self._new_client(WorkerClient, self._spawn(options, WorkerActor), options)

    async def _start_worker(self, index: int, worker: WorkerClient) -> None:
        self._worker_nodes[index] = await worker.start(self._config, self._run_dir, index, self.model)
        if index == 0 and self._config.generator.enable_http_endpoint:
            file = self._run_dir / "endpoint.json"
            url = await worker.open_endpoint(several_nodes=not self.layout.single_node, file=file)
            logger.info("The policy is served at %s, with the key in %s", url, file)

    def _new_client[C: ActorClient](self, kind: type[C], handle: ActorHandle, options: ActorOptions) -> C:
        client = kind(handle, name=options.log_file.stem, log_file=options.log_file)
        self._spawned.append(client)
        return client

    def _log_file(self, name: str) -> Path:
        return self._run_dir / "logs" / f"{name}.log"

    def _gpus(self, wanted: int) -> int:
        """Returns the GPUs to ask for, which are none on a cluster of CPUs."""
        return wanted if self.layout.device == "cuda" else 0


async def _close_all(actors: Sequence[PoolMember]) -> None:
    with suppress(TimeoutError):
        closing = asyncio.gather(*(actor.close() for actor in actors), return_exceptions=True)
        await asyncio.wait_for(closing, _CLOSE_SEC)

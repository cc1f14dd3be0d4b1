"""A rollout worker: environments and their gateways. It plays whole groups, and returns only their summaries."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from threading import Thread

from skyrl_core.config.generic import generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.config.sources import sources_of
from skyrl_core.config.window import for_evaluation, with_window
from skyrl_core.errors import first_cause
from skyrl_core.extensions import abandoned_threads
from skyrl_core.gateway.gateway import Generate
from skyrl_core.gateway.server import PolicyServer
from skyrl_core.models.chat_template import ChatTemplate
from skyrl_core.rollout.admission import CacheRoom, TrialSlots
from skyrl_core.rollout.endpoints import Endpoint, start_endpoint
from skyrl_core.rollout.environment import environment_class
from skyrl_core.rollout.groups import GroupRequest, RunningEpisode
from skyrl_core.rollout.orphans import Orphans
from skyrl_core.rollout.phases import Activity, EpisodeClock
from skyrl_core.rollout.playing import EpisodePlayer, PlayedSource
from skyrl_core.rollout.rewarding import Rewarder
from skyrl_core.rollout.transcribing import Transcriber
from skyrl_core.rollout.treatment import cap_zeroed_rewards, mask_broken_agent, mask_broken_grading
from skyrl_core.storage.spool import write_group
from skyrl_core.trajectory import Group, GroupSummary, Task, common_tokens

logger = logging.getLogger(__name__)

# A thread that outlives the wait for it by this long is stuck.
_STUCK_SEC = 5.0


class RolloutWorker:
    """Plays groups of episodes with one instance of each source's environment, against gateways of its own.

    Build it on the event loop that will run it.
    """

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        index: int,
        template: ChatTemplate,
        context_window: int,
        engines: Sequence[Generate | None],
    ) -> None:
        config = with_window(config, context_window)
        settings = generic_settings(config)
        workers = config.rollout_workers
        self._deadline_sec = config.trainer.fully_async.group_deadline_sec
        self._episodes_at_deadline = config.episodes_at_deadline
        self._transcriber = Transcriber(config, run_dir)

        def new_endpoint(config: Config) -> Endpoint:
            self._endpoints.append(start_endpoint(config, index, template, context_window, engines))
            return self._endpoints[-1]

        def share_of(slots: int) -> int:
            return len(range(index, slots, workers))  # the first workers take the remainder

        self._endpoints: list[Endpoint] = []
        run_endpoint = new_endpoint(config)
        self._gateway = run_endpoint.gateway
        self._sources: dict[str, PlayedSource] = {}
        for source in sources_of(config):
            own_settings = generic_settings(source.config)
            evaluation_config = for_evaluation(source.config)
            training = new_endpoint(source.config) if source.own_settings else run_endpoint
            self._sources[source.name] = PlayedSource(
                environment=environment_class(source.config)(source.config, run_dir),
                environment_name=source.config.environment_class,
                errors=own_settings.errors,
                retries=own_settings.retries,
                rewards=Rewarder(source.config.rewards, own_settings.errors, source.config.overlong_limit),
                slots=TrialSlots(share_of(source.own_concurrency)) if source.own_concurrency else None,
                training=training,
                evaluation=training if evaluation_config is source.config else new_endpoint(evaluation_config),
            )
        needs_discard = any(source.environment.needs_discard() for source in self._sources.values())
        self._orphans = Orphans(run_dir / "open_attempts", index, workers, self._discard if needs_discard else None)
        self._removing_orphans = asyncio.create_task(self._orphans.remove())

        slots = TrialSlots(share_of(settings.concurrent_episodes))
        self._cache_room = CacheRoom(min_running=config.generator.n_samples_per_prompt)
        self._cache_share = (config.trainer.fully_async.max_kv_cache_share or 0) / workers
        self._players = {
            name: EpisodePlayer(source, config.trainer.seed, slots, self._cache_room, self._orphans)
            for name, source in self._sources.items()
        }
        self._policy_server: PolicyServer | None = None
        self._endpoint_port = config.generator.http_endpoint_port

        self._group_tasks: set[asyncio.Task] = set()
        self._clocks: dict[str, list[EpisodeClock]] = {}
        self._abandoned_threads: dict[Thread, float] = {}

    async def run_group(self, request: GroupRequest) -> GroupSummary:
        """Plays a group, writes its tokens and its transcript, and returns its summary."""
        work = asyncio.create_task(self._run_group(request))
        self._group_tasks.add(work)
        work.add_done_callback(self._group_tasks.discard)
        try:
            return await work
        except Exception as error:
            logger.exception("The group %s failed", request.name)
            cause = first_cause(error)
            raise cause from cause.__cause__

    async def _run_group(self, request: GroupRequest) -> GroupSummary:
        abandoned_threads.set(self._abandoned_threads)
        members = [RunningEpisode(sample) for sample in range(request.episodes)]
        self._clocks[request.name] = [member.clock for member in members]
        try:
            await self._play_episodes(request, members)
        finally:
            del self._clocks[request.name]

        episodes = [member.episode() for member in members]
        if not request.task.evaluation:
            episodes = mask_broken_grading(episodes, self._source_of(request.task).environment.grader_errors)
            episodes = mask_broken_agent(episodes)
        episodes = cap_zeroed_rewards(episodes)

        played = [member.played() for member in members]
        await self._transcriber.write(request.name, request.epoch, request.task, episodes, played)
        if request.spool_file:
            await asyncio.to_thread(write_group, request.spool_file, Group(request.epoch, request.task.id, episodes))
        versions = {version for episode in episodes for turn in episode.turns for version in turn.reply.versions}
        return GroupSummary(
            episodes=[member.summary(episode) for episode, member in zip(episodes, members, strict=True)],
            oldest_version=min(versions, default=None),
            newest_version=max(versions, default=None),
            path=str(request.spool_file) if request.spool_file else None,
            name=request.name,
            common_tokens=common_tokens(episodes),
        )

    async def _play_episodes(self, request: GroupRequest, members: list[RunningEpisode]) -> None:
        """Waits for every episode or, once the group's deadline has passed, for enough that have a reward."""
        player = self._players[request.task.data_source]
        async with asyncio.TaskGroup() as episodes:
            running = {episodes.create_task(player.play(request, member)) for member in members}
            if self._deadline_sec is None or request.task.evaluation:
                return
            for member in members:
                await member.begun.wait()
            _, running = await asyncio.wait(running, timeout=self._deadline_sec)
            while running and sum(member.has_reward for member in members) < self._episodes_at_deadline:
                _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for late in running:
                late.cancel()

    def _source_of(self, task: Task) -> PlayedSource:
        return self._sources[task.data_source]

    async def _discard(self, task: Task, name: str) -> None:
        await self._source_of(task).environment.discard(task, name)

    def open_endpoint(self, host: str, file: Path) -> str:
        """Serves the policy outside any episode, and returns the URL.

        It writes the URL and the key to `file`, which only the run's owner can read.
        """
        endpoint = PolicyServer(self._gateway, host, self._endpoint_port)
        self._policy_server = endpoint
        file.touch(0o600)
        file.write_text(json.dumps({"format_version": 1, "base_url": endpoint.base_url, "api_key": endpoint.api_key}))
        return endpoint.base_url

    def set_engines(self, engines: Sequence[Generate | None], held: bool) -> None:
        """Tells the gateways which engines serve. None is one that is away, and `held` means a weight sync."""
        for endpoint in self._endpoints:
            endpoint.gateway.set_engines(engines, held)

    def set_cache_size(self, tokens: int) -> None:
        """Takes the size of the serving engines' KV caches together, which is 0 if that is not known."""
        self._cache_room.capacity = tokens * self._cache_share or None

    def set_reward_model(self, score: Callable[[list[dict[str, str]]], Awaitable[float]] | None) -> None:
        """Takes the reward model's scoring call, or None while that is away."""
        for source in self._sources.values():
            source.rewards.model = score

    def activity(self) -> Activity:
        """Returns what the episodes of the running groups are doing."""
        return Activity.of(clock for clocks in self._clocks.values() for clock in clocks)

    def trials_in_flight(self) -> int:
        """Counts the open attempts. It raises if the gateway has stopped, so it also serves as a health check."""
        for endpoint in self._endpoints:
            if endpoint.server.serving.done():
                raise RuntimeError("The gateway has stopped") from endpoint.server.serving.exception()
        return sum(len(endpoint.gateway.attempts) for endpoint in self._endpoints)

    def stuck_threads(self) -> int:
        """Counts the threads of the user's code that go on although nobody waits for them."""
        for thread in [thread for thread in self._abandoned_threads if not thread.is_alive()]:
            del self._abandoned_threads[thread]
        return sum(time.monotonic() - since >= _STUCK_SEC for since in self._abandoned_threads.values())

    async def close(self) -> None:
        """Cancels the running trials and waits for them, so that each removes its sandbox."""
        for work in self._group_tasks:
            work.cancel()
        await asyncio.gather(*self._group_tasks, self._removing_orphans, return_exceptions=True)
        servers = [self._policy_server, *(endpoint.server for endpoint in self._endpoints)]
        await asyncio.gather(*(server.close() for server in servers if server))
        await asyncio.gather(*(source.environment.close() for source in self._sources.values()))

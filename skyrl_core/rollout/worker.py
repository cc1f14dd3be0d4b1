"""A rollout worker: an environment and its gateway. It plays whole groups, and returns only their summaries."""

import asyncio
import json
import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skyrl_core.config.schema import Config
from skyrl_core.gateway.gateway import Budget, Gateway, Generate, RequestOptions
from skyrl_core.gateway.router import Router
from skyrl_core.gateway.server import GatewayServer, PolicyServer
from skyrl_core.gateway.template import ChatTemplate
from skyrl_core.rollout.environment import Failure, Outcome, environment_class
from skyrl_core.rollout.retries import retry_wait
from skyrl_core.rollout.spool import write_group
from skyrl_core.rollout.treatment import judge, judge_group
from skyrl_core.trajectory import Episode, Group, GroupSummary, Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupRequest:
    name: str
    """Unique in the run."""
    epoch: int
    task: Task
    episodes: int
    spool_file: Path | None
    """None for evaluation."""


class RolloutWorker:
    """Build it on the event loop that will run it."""

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        index: int,
        template: ChatTemplate,
        context_window: int,
        engines: Sequence[Generate],
    ) -> None:
        generator, bench, workers = config.generator, config.terminal_bench_config, config.rollout_workers
        self._rules, self._seed = bench.harbor, config.trainer.seed
        self._environment = environment_class(config)(config, run_dir)
        self._slots = asyncio.Semaphore(len(range(index, bench.harbor.n_concurrent_trials, workers)))
        reply_limit = min(generator.sampling_params.max_generate_length, bench.model_info.max_output_tokens)
        body = bench.harbor.extra_body
        self._gateway = Gateway(
            template,
            engines,
            Router(len(engines), first=index * len(engines) // workers, slack=generator.n_samples_per_prompt),
            generator.sampling_params.sampling,
            Budget(context_window, bench.model_info.max_input_tokens, reply_limit),
            RequestOptions(
                bench.harbor.template_variables,
                body.get("response_prefix") or bench.harbor.response_prefix,
                body.get("max_tokens"),
            ),
        )
        self._endpoint: PolicyServer | None = None
        self._endpoint_port = generator.http_endpoint_port
        self._server = GatewayServer(self._gateway)
        self._groups: set[asyncio.Task] = set()

    async def run_group(self, request: GroupRequest) -> GroupSummary:
        work = asyncio.create_task(self._run_group(request))
        self._groups.add(work)
        work.add_done_callback(self._groups.discard)
        return await work

    async def _run_group(self, request: GroupRequest) -> GroupSummary:
        async with asyncio.TaskGroup() as members:
            running = [members.create_task(self._run_episode(request, sample)) for sample in range(request.episodes)]
        episodes = judge_group([member.result() for member in running], self._rules)
        if request.spool_file:
            await asyncio.to_thread(write_group, request.spool_file, Group(request.epoch, request.task.id, episodes))
        versions = (min(turn.reply.versions) for episode in episodes for turn in episode.turns)
        path = str(request.spool_file) if request.spool_file else None
        return GroupSummary([episode.summary() for episode in episodes], min(versions, default=None), path)

    async def _run_episode(self, request: GroupRequest, sample: int) -> Episode:
        name = f"{request.name}-{sample}-{re.sub(r'[^A-Za-z0-9_-]', '_', request.task.id)[-40:]}"
        seed = f"{self._seed}/{request.epoch}/{request.task.id}/{sample}"
        jitter = random.Random(seed)
        retried: tuple[str, ...] = ()
        while True:
            attempt_name = f"{name}-retry{len(retried)}" if retried else name
            episode, failure = await self._attempt(request, attempt_name, seed)
            wait = retry_wait(failure, len(retried), self._rules, jitter) if failure else None
            if failure is None or wait is None:
                return replace(episode, retried=retried)
            retried += (failure.lineage[0],)
            await asyncio.sleep(wait)

    async def _attempt(self, request: GroupRequest, name: str, seed: str) -> tuple[Episode, Failure | None]:
        """Holds a trial slot, and has a token record of its own."""
        async with self._slots, self._gateway.attempt(request.name, seed) as attempt:
            try:
                outcome = await self._environment.run(request.task, name, self._server.api_base(attempt))
            except Exception as error:
                logger.exception("The environment raised in %s", name)
                outcome = Outcome(None, Failure.of(error, infrastructure=True))
        fault, failure = attempt.fault is not None, outcome.failure
        episode = judge(outcome, attempt.record.branches, self._rules, gateway_fault=fault, held_sec=attempt.held_sec)
        if episode.error:
            detail = attempt.fault or (failure.message if failure else "")
            logger.warning("%s ended in %s (%s): %s", name, episode.error, episode.treatment, detail)
        return episode, failure or (Failure((str(episode.error),), "") if fault else None)

    def open_endpoint(self, host: str, file: Path) -> str:
        """Returns its URL. Only the run's owner can read the file, which also has the key."""
        self._endpoint = endpoint = PolicyServer(self._gateway, host, self._endpoint_port)
        file.touch(0o600)
        file.write_text(json.dumps({"format_version": 1, "base_url": endpoint.base_url, "api_key": endpoint.api_key}))
        return endpoint.base_url

    def set_held(self, held: bool) -> None:
        self._gateway.set_held(held)

    def trials_in_flight(self) -> int:
        if self._server.serving.done():
            raise RuntimeError("The gateway has stopped") from self._server.serving.exception()
        return len(self._gateway.attempts)

    async def close(self) -> None:
        """Cancels the running trials and waits for them, so that each removes its sandbox."""
        for work in self._groups:
            work.cancel()
        await asyncio.gather(*self._groups, return_exceptions=True)
        await asyncio.gather(*(server.close() for server in (self._server, self._endpoint) if server))

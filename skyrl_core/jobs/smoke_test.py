"""`check.level=full`: it does each thing that a run does on its nodes, once, and at its largest."""

import asyncio
import logging
import os
import random
import time
from collections.abc import Awaitable, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from skyrl_core.checks.teacher_servers import check_teacher_servers
from skyrl_core.config.distillation import teacher_terms
from skyrl_core.config.sources import sources_of
from skyrl_core.errors import RunError, UserError
from skyrl_core.jobs import common
from skyrl_core.jobs.run import load_tasks
from skyrl_core.jobs.shell import Ending, Job, JobNeeds, closing_fleet, folder_of_its_own
from skyrl_core.kept_sets import MAX_LISTED, KeptSet, kept_set
from skyrl_core.models.source import find_model
from skyrl_core.models.teachers import with_teachers
from skyrl_core.placement.roles import rl_roles
from skyrl_core.rollout.environment import environment_class
from skyrl_core.rollout.groups import GroupRequest
from skyrl_core.runtime.fleet import Fleet
from skyrl_core.runtime.scoring import Scoring
from skyrl_core.runtime.weight_sync import weight_sync
from skyrl_core.scheduling.batch import LearningRates, PlannedEpisode, longest_micro_batch
from skyrl_core.storage.run_folder import resumes_own_checkpoint
from skyrl_core.storage.spool import read_group, write_group
from skyrl_core.tracking.progress import Progress
from skyrl_core.training.context import RunContext
from skyrl_core.trajectory import DEFAULT_SOURCE, REFUSED_REQUEST, Episode, Group, GroupSummary, Reply, Task, Turn

logger = logging.getLogger(__name__)

# Enough to change weights that are rounded to bfloat16, so that the second sync has something to carry.
_RATES = LearningRates(policy=1e-4, critic=1e-4)
_LOGS = "See the logs in the folder above."
_NETWORK = "Check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and that the nodes can reach each other."
_SANDBOXES = "Check that compute nodes can reach the sandboxes, and that the agent can start there."
_MEMORY = (
    "If memory ran out, lower trainer.max_micro_batch_tokens, set trainer.selective_checkpointing=false, shard "
    "over more GPUs, or set cpu_offload."
)


class SmokeTestJob(Job):
    """Tries a run's roles in a folder of its own, which has the logs. It publishes and tracks nothing."""

    def prepare(self, progress: Progress) -> JobNeeds:
        """Loads the model, and chooses the tasks to play from each source."""
        config = self.config
        if config.sft.enabled:
            raise UserError(
                "check.level=full rehearses reinforcement learning. For fine-tuning, run trainer.max_steps=1."
            )
        roles = rl_roles(config)
        common.check_servers_are_reachable(roles)
        folder = folder_of_its_own(config, f"check-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        model = with_teachers(config, find_model(config), resumes=resumes_own_checkpoint(config))
        check_teacher_servers(config, model)
        train_tasks, _ = load_tasks(config)
        self._tasks: list[Task] = []
        for source in sources_of(config):
            if own_tasks := source.own_tasks(train_tasks):
                self._tasks += environment_class(source.config).rehearsal_tasks(source.config, own_tasks)
        return JobNeeds(roles, model, folder)

    async def run(self, context: RunContext) -> str:
        """Goes through the stages on a fleet of its own."""
        async with closing_fleet(context.new_fleet(), context.progress) as fleet:
            await _Stages(context, fleet).run(self._tasks)
        return "every stage passed"

    def conclude(self, context: RunContext, ending: Ending, stop_signals: Sequence[int]) -> None:
        """Says why the check has not passed, if it has not."""
        if ending.status != "completed":
            verb = "failed" if ending.status == "failed" else "was interrupted"
            logger.error("The full check %s: %s", verb, ending.reason)


class _Stages:
    """The stages of the check. Each returns what it has found, for the user to read."""

    def __init__(self, context: RunContext, fleet: Fleet) -> None:
        self._context = context
        self._fleet = fleet
        self._model = context.model
        self._teachers = teacher_terms(context.config)
        self._sampling = context.config.generator.sampling_params.sampling
        # Nothing here would replace an engine that a repeated sync has left out.
        self._weights = weight_sync(context.config, fleet, context.folder.spool, max_retries=0)

    async def run(self, tasks: Sequence[Task]) -> None:
        """Goes through the stages. The first that fails raises a `RunError` with its remedy."""
        await self._stage("Starting the actors", self._fleet.start(), _LOGS)
        await self._stage("Syncing weights and comparing logprobs", self._sync(0), _NETWORK)
        for number, task in enumerate(tasks):
            await self._stage(f"Playing one episode of {task.key}", self._play(task, f"check{number}"), _SANDBOXES)
        training = f"Training on sequences of {self._model.context_window} tokens"
        teachers = {term.name: source for source, term in reversed(self._teachers.items())}
        for source in teachers.values() or [DEFAULT_SOURCE]:
            name = f"{training}, with the teacher of {source}" if teachers else training
            await self._stage(name, self._train(source), _MEMORY)
        await self._stage("Syncing the changed weights and comparing logprobs", self._sync(1), _NETWORK)

    async def _stage(self, name: str, work: Awaitable[str | None], remedy: str) -> None:
        self._context.progress.phase = name.lower()
        began = time.monotonic()
        try:
            finding = await work
        except RunError as error:
            raise RunError(f"{name}: {error}. {remedy}") from error
        logger.info("%s: %.1f s%s", name, time.monotonic() - began, f", {finding}" if finding else "")

    async def _sync(self, version: int) -> str:
        await self._weights.sync(version)
        gap = await self._weights.compare(self._model.tokenizer(), self._sampling)
        return f"mean gap {gap:.2g}; {self._weights.coverage()}"

    async def _play(self, task: Task, name: str) -> str:
        """Plays an episode, and reports the counts by which a broken agent can be told from a weak model."""
        path = self._context.folder.spool / f"{name}.msgpack"
        request = GroupRequest(name, epoch=0, task=replace(task, evaluation=True), episodes=1, spool_file=path)
        group = await self._fleet.deadlines.rollout.wait("The episode", self._fleet.workers.ready[0].run_group(request))
        (episode,) = group.episodes
        (played,) = (await asyncio.to_thread(read_group, path)).episodes
        path.unlink()
        counts = f"{len(played.turns)} request(s), {episode.tool_calls} tool call(s), {episode.branches} branch(es)"
        if episode.malformed_calls:
            counts += f", {episode.malformed_calls} unreadable call(s)"
        # A model that overflows or runs out of time has still shown that the sandbox and the gateway work.
        if not episode.sampled_tokens or episode.treatment == "mask" or episode.error == REFUSED_REQUEST:
            raise RunError(f"it ended in {episode.error} after {counts}; see {self._context.folder.logs}/rollout-0.log")
        return f"{counts}, reward {episode.reward}" + (f" after {episode.error}" if episode.error else "")

    async def _train(self, source: str) -> str:
        """Takes two updates, because the first makes AdamW's moments only after its backward pass."""
        spool = self._context.folder.spool
        ranks = self._context.layout.roles.ranks
        path = spool / "longest.msgpack"
        room = self._context.layout.room
        lengths = longest_micro_batch(self._context.config.trainer, self._model.context_window, room)
        vocabulary = range(len(self._model.tokenizer()))
        episodes = [self._random_episode(vocabulary, length, seed) for seed, length in enumerate(lengths)]
        await asyncio.to_thread(write_group, path, Group(epoch=0, task="longest", episodes=episodes))
        scored = await self._scored(GroupSummary([], oldest_version=0, path=str(path), source=source))
        weight = 1 / sum(lengths) / ranks
        # These tokens' ratios may be far above 1, where the clip would leave a positive advantage no gradient.
        batch = [
            PlannedEpisode(
                str(scored),
                index,
                length,
                advantage=-1.0,
                token_weight=weight,
                kl_weight=weight,
                entropy_weight=weight,
                teacher=self._teachers.get(source),
            )
            for index, length in enumerate(lengths)
        ]
        # Whitening would leave nothing of advantages that are all equal.
        updates = [[batch], [[replace(episode, advantage=-2.0) for episode in batch]]]
        async with self._fleet.turns.for_learner():
            training = self._fleet.learner.train([updates] * ranks, _RATES, spool / "stop")
            metrics = await self._fleet.deadlines.learner.wait("The step", training)
        assert metrics is not None, "nothing here asks the ranks to abandon a step"
        path.unlink()
        scored.unlink(missing_ok=True)
        # A user's token estimator takes the place of these advantages, and may well give random tokens none.
        may_be_zero = self._context.config.trainer.algorithm.token_estimator
        if not metrics["policy/updated"] or not (metrics["policy/grad_norm"] > 0 or may_be_zero):
            raise RunError("the gradient was zero or not finite")
        return f"{sum(lengths)} tokens in a micro-batch"

    async def _scored(self, group: GroupSummary) -> Path:
        """Returns the group's file, with the logprobs of a teacher or a reference that has its own processes."""
        async with aclosing(Scoring(self._fleet, self._teachers, Path.unlink)) as scoring:
            (scored,) = await self._fleet.deadlines.learner.wait("The scoring", scoring.scored([group]))
        return Path(str(scored.path))

    def _random_episode(self, vocabulary: range, length: int, seed: int) -> Episode:
        """Makes an episode in which every token but the first is trained, which takes the most memory."""
        top_k = self._sampling.top_k
        rng = random.Random(seed)
        kept: list[KeptSet]
        if 0 < top_k <= MAX_LISTED:
            rows = [rng.sample(vocabulary, min(top_k, len(vocabulary))) for _ in range(length)]
            first, *ids = (row[0] for row in rows)
            kept = list(rows[1:])
        else:
            first, *ids = rng.choices(vocabulary, k=length)
            kept = [kept_set(vocabulary)] * len(ids)
        recorded = kept if self._sampling.records_kept_sets else None
        reply = Reply(ids, [-30.0] * len(ids), [0] * len(ids), recorded, "length")
        return Episode([[Turn([first], reply)]], reward=1.0)

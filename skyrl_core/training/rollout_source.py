"""The batches of reinforcement learning: groups of episodes, which the workers play while the learner trains."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Any

from skyrl_core.algorithms.guards import stale_lr_scale
from skyrl_core.config.distillation import teacher_terms
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.runtime.engine_actor import EngineClient
from skyrl_core.runtime.scoring import Scoring
from skyrl_core.runtime.weight_sync import weight_sync
from skyrl_core.scheduling.batch import LearningRates, groups_with_signal, scheduled_rates
from skyrl_core.tracking.metrics import engine_metrics, generation_metrics, reward_metrics, staleness_metrics
from skyrl_core.training.batch_entropy import batch_entropy
from skyrl_core.training.batch_plans import plan_batch
from skyrl_core.training.batch_source import StepPlan, is_due
from skyrl_core.training.context import RunContext
from skyrl_core.training.dispatcher import Dispatcher
from skyrl_core.training.policy import Policy
from skyrl_core.training.resume import ResumePoint
from skyrl_core.training.rollouts import Batch, Rollouts
from skyrl_core.training.saving import DataPosition
from skyrl_core.training.stalls import explain_stalls
from skyrl_core.training.validation import Validation
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)


class RolloutSource:
    """The `BatchSource` of reinforcement learning. It keeps the engines, which its batches come from, up to date."""

    def __init__(
        self,
        context: RunContext,
        policy: Policy,
        publisher: Publisher,
        start: ResumePoint,
        train_tasks: Sequence[Task],
        val_tasks: Sequence[Task],
    ) -> None:
        config = context.config
        self._context = context
        self._trainer = config.trainer
        self._policy = policy
        self._fleet = policy.fleet
        self._publisher = publisher
        self._weight_sync = weight_sync(
            config, self._fleet, context.folder.spool, max_retries=config.trainer.max_restarts
        )
        dispatcher = Dispatcher(config, self._fleet, context.folder.earlier_starts)
        self._teachers = teacher_terms(config)
        self._scoring = Scoring(self._fleet, self._teachers, context.folder.discard_spooled)
        self._rollouts = Rollouts(config, dispatcher, context.folder, train_tasks, on_kept=self._scoring.begin)
        self._validation = Validation(context, dispatcher, val_tasks)
        if start.checkpoint:
            self._rollouts.restore(start.checkpoint, start.keeps_groups)
        self._is_syncing = False
        self._startup_metrics: dict[str, float] = {}  # they join those of the next step
        self._step_began = 0.0
        self._scoring_metrics: dict[str, float] = {}
        self._finished_before_training = 0

    @property
    def total_steps(self) -> int:
        """The step at which the ledger plans to end."""
        return self._rollouts.ledger.total_steps

    @property
    def exhausted(self) -> bool:
        """Whether the ledger can fill no further batch."""
        return self._rollouts.ledger.exhausted

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Starts the actors and syncs once. Rollouts, evaluations and healing then run beside the body."""
        context = self._context
        fleet = self._fleet
        began = time.monotonic()
        tokenizer = await self._start_actors()
        async with aclosing(self._scoring), asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(work) for work in (*fleet.pool_supervisors(), fleet.learner.watch())]
            await self._first_sync(tokenizer)
            self._startup_metrics = {"timing/startup": time.monotonic() - began}
            context.progress.load = lambda: {"buffer": self._rollouts.ledger.buffered, "trials": fleet.workers.load}
            background += [
                tasks.create_task(self._validation.run()),
                tasks.create_task(self._rollouts.run()),
                tasks.create_task(self._sync_new_engines()),
                tasks.create_task(explain_stalls(context, self._policy, self._rollouts)),
            ]
            yield
            for task in background:
                task.cancel()

    async def next_batch(self) -> Batch | None:
        """Waits until enough groups have finished and are scored, and returns the oldest, or None at the end."""
        self._step_began = time.monotonic()
        self._context.progress.phase = "waiting for rollouts"
        batch = await self._rollouts.next_batch()
        if batch is None or not self._scoring.is_used:
            return batch
        self._context.progress.phase = "waiting for the teacher or the reference"
        began = time.monotonic()
        groups = await self._scoring.scored(batch.groups)
        self._scoring_metrics = {"timing/scoring_wait": time.monotonic() - began}
        return replace(batch, groups=groups)

    async def plan(self, batch: Batch) -> StepPlan:
        """Turns the groups' summaries into advantages and each rank's micro-batches."""
        began = time.monotonic()
        self._finished_before_training = self._rollouts.finished_groups
        context = self._context
        mini_batches = plan_batch(batch.groups, context.config, context.model, context.layout)
        return StepPlan(mini_batches, self._learning_rates(batch), began, batch.groups)

    def measure(self, batch: Batch, plan: StepPlan, learner_metrics: dict[str, float]) -> dict[str, float]:
        """Returns the learner's metrics with those of the rewards, the staleness, healing and timing."""
        rollouts = self._rollouts
        metrics = {
            **learner_metrics,
            "policy/entropy": batch_entropy(learner_metrics, batch.groups, plan.mini_batches),
            **reward_metrics(batch.groups),
            **staleness_metrics(batch.groups, version=self._policy.step),
            **rollouts.ending_metrics(),
            **rollouts.source_metrics(batch),
            "reward/groups_with_signal": groups_with_signal(batch.groups, self._trainer.algorithm, self._teachers),
            "healing/engines_replaced": self._fleet.engines.replacements,
            "healing/workers_replaced": self._fleet.workers.replacements,
            "timing/wait": plan.began - self._step_began,
            "timing/train": time.monotonic() - plan.began,
            "timing/step": time.monotonic() - self._step_began,  # `sync_weights` overwrites it
            "async/groups_finished_while_training": rollouts.finished_groups - self._finished_before_training,
            "async/groups_dropped": rollouts.dropped_groups,
            **self._scoring_metrics,
            **self._startup_metrics,
        }
        rollouts.reset_ending_metrics()
        self._startup_metrics = {}
        return metrics

    def mark_trained(self, batch: Batch) -> None:
        """Records that each of the batch's groups was trained in this step."""
        for ticket in batch.tickets:
            self._rollouts.record_outcome(ticket, step=self._policy.step)
        self._scoring.release(batch.groups)

    async def sync_weights(self, batch: Batch) -> dict[str, float]:
        """Sends the new weights to the engines, which lets more groups start. Returns the metrics of that."""
        self._context.progress.phase = "syncing weights"
        began = time.monotonic()
        await self._send_weights()
        self._rollouts.serve_version(self._policy.step)
        metrics = {"timing/sync": time.monotonic() - began}
        if is_due(self._context.config.generator.vllm_stats_interval, self._policy.step):
            metrics |= engine_metrics(await self._fleet.engines.ask_all(EngineClient.statistics))
        metrics["timing/step"] = time.monotonic() - self._step_began
        return metrics | generation_metrics(batch.groups, metrics["timing/step"])

    def after_step(self, metrics: dict[str, float]) -> None:
        """Tells the publisher and the watchdog of the step. The watchdog raises if the run should not go on."""
        step = self._policy.step
        self._publisher.stepped(step)
        steps_of_whole_run = step if self.exhausted else None
        for warning in self._rollouts.watchdog.see_step(metrics, whole_run=steps_of_whole_run):
            logger.warning(warning)

    async def evaluate(self) -> None:
        """Begins to play the validation tasks in the background, unless this step has their scores already."""
        step = self._policy.step
        row = self._context.folder.rows.get(step, {})
        # An evaluation from before a resume counts, unless it met later weights, which the resume has undone.
        if "eval/tasks" in row and (row.get("eval/version_max") or 0) <= step:
            return
        training_waits = self._trainer.waits_for_evaluations or step == 0 or self.exhausted
        training_waits |= self._context.layout.engines_sleep
        self._validation.begin(step, beside_training=not training_waits)

    async def wait_for_evaluation(self) -> None:
        """Waits for the running evaluation's groups, each of which has a deadline."""
        self._context.progress.phase = "evaluating"
        await self._validation.wait()

    def position(self) -> DataPosition:
        """Returns the ledger's position and its open groups."""
        return self._rollouts.position()

    async def drain(self, update: asyncio.Task[Any] | None) -> None:
        """Stops the trials, and waits until the ranks have left the update or the sync that was interrupted."""
        fleet = self._fleet
        await fleet.stop_trials()
        if update:
            await update
        if self._is_syncing:  # cancelling the sync has also cancelled its deadline, and the ranks may be stuck in it
            for engine in fleet.engines.ready:  # rank 0 may be waiting for one that hangs
                engine.kill()
            await fleet.deadlines.sync.wait("The weight sync", fleet.learner.ping())

    def ending(self) -> str:
        """Says whether the run has trained all its steps, or ran out of tasks."""
        if self._policy.step < self.total_steps:
            steps = f"{self._policy.step} of {self.total_steps} steps"
            return f"the tasks ran out after {steps}, because groups were dropped"
        return f"trained all {self.total_steps} steps"

    def close(self) -> None:
        """Drops the untrained groups, and warns of tasks that were set aside and of sandboxes that are left."""
        self._rollouts.close()
        if set_aside := self._rollouts.task_health.set_aside:
            logger.warning("Set aside, because they kept failing: %s", ", ".join(set_aside))
        if orphans := list(self._context.folder.path.glob("open_attempts/*/*.json")):
            logger.warning("%d sandbox(es) may still be running: see open_attempts/ in the run's folder", len(orphans))

    def _learning_rates(self, batch: Batch) -> LearningRates:
        """Returns the schedule's rates, with the policy's lowered for a stale batch if `stale_clip` is on."""
        scale = self._stale_lr_scale(batch) if self._trainer.algorithm.stale_clip.enabled else 1.0
        return scheduled_rates(self._trainer, self._policy.step + 1, self.total_steps, scale)

    def _stale_lr_scale(self, batch: Batch) -> float:
        guard = self._trainer.algorithm.stale_clip
        trained_rows = [row for row in self._context.folder.rows.values() if row.get("policy/trained_tokens")]
        entropies = [row["policy/entropy"] or 0.0 for row in trained_rows[-guard.entropy_window :]]
        min_staleness = staleness_metrics(batch.groups, self._policy.step)["async/staleness_min"]
        return stale_lr_scale(
            min_staleness, entropies, alpha=guard.alpha, threshold=guard.entropy_threshold, least=guard.min_lr_scale
        )

    async def _start_actors(self) -> Any:
        """Starts the fleet, and returns the tokeniser, which is read meanwhile."""
        self._context.progress.phase = "starting the learner, engines and rollout workers"
        reading = asyncio.to_thread(self._context.model.tokenizer)
        tokenizer = asyncio.create_task(self._fleet.deadlines.startup.wait("Reading the tokeniser", reading))
        try:
            await self._policy.start()
            return await tokenizer
        finally:
            tokenizer.cancel()

    async def _first_sync(self, tokenizer: Any) -> None:
        """Syncs and compares logprobs. The engines may have these weights already, but a broken sync must show now."""
        self._context.progress.phase = "comparing the engines with the learner"
        await self._weight_sync.sync(self._policy.step)
        gap = await self._weight_sync.compare(tokenizer, self._context.config.generator.sampling_params.sampling)
        logger.info("Engines and learner agree: mean logprob gap %.2g; %s", gap, self._weight_sync.coverage())

    async def _send_weights(self) -> None:
        self._is_syncing = True
        await self._weight_sync.sync(self._policy.step)
        self._is_syncing = False  # an interruption leaves it set, for `drain`

    async def _sync_new_engines(self) -> None:
        """Brings a replaced engine the weights. It cannot wait for the next step's sync: it may be the only one."""
        while True:
            await self._fleet.engines.until(lambda: self._fleet.unsynced_engines)
            async with self._policy.lock:
                if self._fleet.unsynced_engines:
                    await self._send_weights()

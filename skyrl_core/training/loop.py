"""The one training loop. Synchronous training is the same loop at staleness 0."""

import asyncio
import logging
import time
from collections.abc import Sequence

from skyrl_core.algorithms.schedules import learning_rate_share
from skyrl_core.config.schema import Config
from skyrl_core.errors import RunError
from skyrl_core.tracking.metrics import (
    engine_metrics,
    evaluation_metrics,
    reward_metrics,
    staleness_metrics,
    why_no_update,
)
from skyrl_core.tracking.progress import Progress
from skyrl_core.tracking.run_folder import RunFolder
from skyrl_core.training.batch import plan_step
from skyrl_core.training.dispatcher import Dispatcher
from skyrl_core.training.fleet import Fleet, within
from skyrl_core.training.model_source import ModelSource
from skyrl_core.training.rollouts import Batch, Rollouts
from skyrl_core.training.sync import PROBE_TEXTS, WeightSync
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)

_MOST_IDLE_STEPS = 5


class TrainingLoop:
    def __init__(
        self,
        config: Config,
        model: ModelSource,
        fleet: Fleet,
        train_tasks: Sequence[Task],
        val_tasks: Sequence[Task],
        folder: RunFolder,
        progress: Progress,
    ) -> None:
        self._config, self._model, self.fleet = config, model, fleet
        self._val_tasks, self._folder, self._progress = val_tasks, folder, progress
        self.weights = WeightSync(self.fleet)
        self._dispatcher = Dispatcher(config, self.fleet)
        self.rollouts = Rollouts(config, self._dispatcher, folder, train_tasks)
        self.step = 0
        self._evaluated_step: int | None = None

    async def run(self) -> str:
        """Supervises the loop: the first failure of any part cancels the rest. Returns why it ended."""
        try:
            await within(self._config, "startup_sec", "Start-up", self._start())
            async with asyncio.TaskGroup() as tasks:
                watchers = [self.fleet.watch(self._show_load), self.fleet.watch_ranks()]
                background = [tasks.create_task(watcher) for watcher in watchers]
                await within(self._config, "sync_sec", "The first weight sync", self._prove_sync())
                training = tasks.create_task(self._train())  # first, so that step 0's evaluation is served first
                background.append(tasks.create_task(self.rollouts.run()))
                await training
                for task in background:
                    task.cancel()
        finally:
            self._progress.phase = "stopping"
            await self.fleet.close()
            self.rollouts.close()
        planned = self.rollouts.ledger.total_steps
        if self.step < planned:
            return f"the tasks ran out after {self.step} of {planned} steps, because groups were dropped"
        return f"trained all {planned} steps"

    async def _start(self) -> None:
        self._progress.phase = "starting the learner, engines and rollout workers"
        tokenizer, _ = await asyncio.gather(asyncio.to_thread(self._model.tokenizer), self.fleet.start())
        self._probe_prompts = [tokenizer.encode(text)[:16] for text in PROBE_TEXTS]

    async def _prove_sync(self) -> None:
        """The engines have these weights already. Sending them proves the path before any work depends on it."""
        self._progress.phase = "comparing the engines with the learner"
        await self.weights.connect()
        await self.weights.sync(0)
        dtype = "bfloat16" if self.fleet.layout.device == "cuda" else self.fleet.layout.engine_dtype
        gap = await self.weights.probe(self._probe_prompts, self._config.generator.sampling_params.sampling, dtype)
        logger.info("Engines and learner agree: mean logprob gap %.2g", gap)

    async def _train(self) -> None:
        """Waits for a batch, the learner, then the sync. Rollouts go on meanwhile, within the staleness bound."""
        trainer, ledger = self._config.trainer, self.rollouts.ledger
        self._progress.total_steps = ledger.total_steps
        if trainer.eval_before_train:
            await self._evaluate()
        idle_steps = 0
        while True:
            began = time.monotonic()
            self._progress.phase = "waiting for rollouts"
            batch = await self.rollouts.next_batch()
            if batch is None:
                break
            metrics = {"timing/wait": time.monotonic() - began}
            metrics |= await self._update(batch)
            try:
                metrics |= await self._sync()
            finally:  # the update has happened, whatever became of the sync
                self._record(metrics | {"timing/step": time.monotonic() - began})
            idle_steps = 0 if metrics["policy/updated"] else idle_steps + 1
            if idle_steps == _MOST_IDLE_STEPS or (ledger.exhausted and idle_steps == self.step):
                raise RunError(f"The last {idle_steps} step(s) made no update: {why_no_update(metrics)}")
            if trainer.hf_save_interval > 0 and self.step % trainer.hf_save_interval == 0:
                await self._export()
            if trainer.eval_interval > 0 and self.step % trainer.eval_interval == 0 and not ledger.exhausted:
                await self._evaluate()
        await self._export()  # first, so that a failed evaluation cannot cost the model
        if trainer.eval_interval > 0:
            await self._evaluate()

    async def _update(self, batch: Batch) -> dict[str, float]:
        self._progress.phase = "training"
        trainer, fleet = self._config.trainer, self.fleet
        began, finished_before = time.monotonic(), self.rollouts.finished_groups
        plans = plan_step(batch.groups, trainer, len(fleet.ranks), self._model.context_window)
        optimizer, total = trainer.policy.optimizer_config, self.rollouts.ledger.total_steps
        lr = optimizer.lr * learning_rate_share(optimizer.scheduler, self.step + 1, optimizer.num_warmup_steps, total)
        calls = [fleet.call(rank, "train", plan, lr) for rank, plan in zip(fleet.ranks, plans, strict=True)]
        metrics = (await within(self._config, "learner_sec", f"Step {self.step + 1}", asyncio.gather(*calls)))[0]
        metrics |= reward_metrics(batch.groups) | staleness_metrics(batch.groups, version=self.step)
        metrics |= self.rollouts.endings
        self.rollouts.endings.clear()
        self.step += 1
        for ticket in batch.tickets:
            self.rollouts.settle(ticket, step=self.step)
        return metrics | {
            "timing/train": time.monotonic() - began,
            "async/groups_finished_while_training": self.rollouts.finished_groups - finished_before,
            "async/groups_dropped": self.rollouts.dropped_groups,
        }

    async def _sync(self) -> dict[str, float]:
        self._progress.phase = "syncing weights"
        began = time.monotonic()
        await within(self._config, "sync_sec", f"Weight sync {self.step}", self.weights.sync(self.step))
        self.rollouts.serve_version(self.step)
        metrics, interval = {"timing/sync": time.monotonic() - began}, self._config.generator.vllm_stats_interval
        if interval > 0 and self.step % interval == 0:
            asking = self.fleet.call_all(self.fleet.engines, "statistics")
            metrics |= engine_metrics(await within(self._config, "sync_sec", "Collecting engine statistics", asking))
        return metrics

    async def _evaluate(self) -> None:
        """No sync happens meanwhile, so it measures exactly this step's weights."""
        if self._val_tasks and self._evaluated_step != self.step:
            self._progress.phase = "evaluating"
            began = time.monotonic()
            groups = await self._dispatcher.evaluate(self._val_tasks, self.step)
            self._record(evaluation_metrics(groups) | {"timing/eval": time.monotonic() - began})
            self._evaluated_step = self.step

    async def _export(self) -> None:
        folder = self._folder.export_folder(self.step)
        if folder != self._progress.exported:
            self._progress.phase = "exporting"
            exporting = self.fleet.call_all(self.fleet.ranks, "export", folder)
            await within(self._config, "learner_sec", "The export", exporting)
            self._progress.exported = folder

    def _record(self, metrics: dict[str, float]) -> None:
        self._folder.record_step(self.step, metrics)
        self._progress.record_step(self.step, metrics)

    def _show_load(self, trials_in_flight: int) -> None:
        self._progress.trials_in_flight, self._progress.buffered = trials_in_flight, self.rollouts.ledger.buffered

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
from skyrl_core.training.resume import Start
from skyrl_core.training.rollouts import Batch, Rollouts
from skyrl_core.training.saving import Saver
from skyrl_core.training.sync import PROBE_TEXTS, WeightSync
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)

_MOST_IDLE_STEPS = 5


def _is_due(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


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
        start: Start,
    ) -> None:
        self._config, self._model, self.fleet = config, model, fleet
        self._val_tasks, self._folder, self._progress = val_tasks, folder, progress
        self.weights = WeightSync(self.fleet)
        self._dispatcher = Dispatcher(config, self.fleet, folder.earlier_starts)
        self.rollouts = Rollouts(config, self._dispatcher, folder, train_tasks)
        self._saver = Saver(config, fleet, folder, self.rollouts, start)
        self._resumed = start.checkpoint
        self.step = start.checkpoint.state.step if start.checkpoint else 0
        if start.checkpoint:
            self.rollouts.restore(start.checkpoint, start.keeps_groups)
        self._stop_file = folder.spool / "stop"
        self.began_training = self._syncing = False
        self._exported_step: int | None = None
        self._updating: asyncio.Task[dict[str, float] | None] | None = None
        self._last_save: asyncio.Task[None] | None = None

    async def run(self) -> str:
        """Supervises the loop: the first failure of any part cancels the rest. Returns why it ended."""
        try:
            await within(self._config, "startup_sec", "Start-up", self._start())
            async with asyncio.TaskGroup() as tasks:
                watchers = [self.fleet.watch(self._show_load), self.fleet.watch_ranks()]
                background = [tasks.create_task(watcher) for watcher in watchers]
                await within(self._config, "sync_sec", "The first weight sync", self._prove_sync())
                self.began_training = True
                training = tasks.create_task(self._train())  # first, so that step 0's evaluation is served first
                background.append(tasks.create_task(self.rollouts.run()))
                await training
                for task in background:
                    task.cancel()
        except asyncio.CancelledError:
            if self.began_training and self._config.trainer.ckpt_interval > 0:
                self._last_save = asyncio.create_task(
                    within(self._config, "learner_sec", "The last checkpoint", self._save_and_stop())
                )
                await self._last_save
            raise
        finally:
            self._progress.phase = "stopping"
            if self._updating:
                self._updating.cancel()
            try:
                await self._saver.close(finish=self._last_save is None)
            finally:
                await self.fleet.close()
                self.rollouts.close()
                self._stop_file.unlink(missing_ok=True)
        planned = self.rollouts.ledger.total_steps
        if self.step < planned:
            return f"the tasks ran out after {self.step} of {planned} steps, because groups were dropped"
        return f"trained all {planned} steps"

    def hurry(self) -> None:
        """Gives up the checkpoint that an interruption is waiting for."""
        if self._last_save:
            self._last_save.cancel()

    async def _save_and_stop(self) -> None:
        self._progress.phase = "writing a checkpoint; Ctrl-C again gives it up"
        self._stop_file.touch()
        await self.fleet.stop_trials()
        if self._updating:
            await self._updating
        if self._syncing:  # the interruption has taken its deadline away, and the ranks may be stuck in it
            await within(self._config, "sync_sec", "The weight sync", self.fleet.call_all(self.fleet.ranks, "ping"))
        await self._saver.save(self.step)
        await self._saver.wait()

    async def _start(self) -> None:
        self._progress.phase = "starting the learner, engines and rollout workers"
        tokenizer, _ = await asyncio.gather(asyncio.to_thread(self._model.tokenizer), self.fleet.start())
        self._probe_prompts = [tokenizer.encode(text)[:16] for text in PROBE_TEXTS]
        if self._resumed:
            await self.fleet.call_all(self.fleet.ranks, "load", self._resumed.folder / "learner")

    async def _prove_sync(self) -> None:
        """Even where the engines have these weights already, this proves the path before any work depends on it."""
        self._progress.phase = "comparing the engines with the learner"
        await self.weights.connect()
        await self.weights.sync(self.step)
        dtype = "bfloat16" if self.fleet.layout.device == "cuda" else self.fleet.layout.engine_dtype
        gap = await self.weights.probe(self._probe_prompts, self._config.generator.sampling_params.sampling, dtype)
        logger.info("Engines and learner agree: mean logprob gap %.2g", gap)

    async def _train(self) -> None:
        """Waits for a batch, the learner, then the sync. Rollouts go on meanwhile, within the staleness bound."""
        trainer, ledger = self._config.trainer, self.rollouts.ledger
        self._progress.total_steps = ledger.total_steps
        self._progress.step = self.step
        idle_steps = 0
        while True:
            await self._between_steps()
            began = time.monotonic()
            self._progress.phase = "waiting for rollouts"
            batch = await self.rollouts.next_batch()
            if batch is None:
                break
            # Shielded, because only the ranks can say whether an interrupted update has happened.
            self._updating = asyncio.create_task(self._update(batch, began))
            metrics = await asyncio.shield(self._updating)
            assert metrics is not None, "only an interruption abandons a step"
            timings = await self._sync() | {"timing/step": time.monotonic() - began}
            self._folder.record_step(self.step, timings)
            self._progress.record_step(self.step, metrics | timings)
            idle_steps = 0 if metrics["policy/updated"] else idle_steps + 1
            if idle_steps == _MOST_IDLE_STEPS or (ledger.exhausted and idle_steps == self.step):
                raise RunError(f"The last {idle_steps} step(s) made no update: {why_no_update(metrics)}")
            self._saver.check()
            if _is_due(trainer.ckpt_interval, self.step):
                await self._saver.save(self.step)
        if trainer.ckpt_interval > 0:
            await self._saver.save(self.step)
        await self._export()  # first, so that a failed evaluation cannot cost the model
        if trainer.eval_interval > 0:
            await self._evaluate()
        await self._saver.wait()

    async def _between_steps(self) -> None:
        """Also after a resume, since the checkpoint came before these."""
        trainer = self._config.trainer
        if self.step and _is_due(trainer.hf_save_interval, self.step):
            await self._export()
        due = _is_due(trainer.eval_interval, self.step) if self.step else trainer.eval_before_train
        if due and not self.rollouts.ledger.exhausted:
            await self._evaluate()

    async def _update(self, batch: Batch, waiting_since: float) -> dict[str, float] | None:
        """Trains the batch and records the step, or does neither."""
        self._progress.phase = "training"
        trainer, fleet = self._config.trainer, self.fleet
        began, finished_before = time.monotonic(), self.rollouts.finished_groups
        plans = plan_step(batch.groups, trainer, len(fleet.ranks), self._model.context_window)
        optimizer, total = trainer.policy.optimizer_config, self.rollouts.ledger.total_steps
        lr = optimizer.lr * learning_rate_share(optimizer.scheduler, self.step + 1, optimizer.num_warmup_steps, total)
        calls = [
            fleet.call(rank, "train", plan, lr, self._stop_file) for rank, plan in zip(fleet.ranks, plans, strict=True)
        ]
        metrics = (await within(self._config, "learner_sec", f"Step {self.step + 1}", asyncio.gather(*calls)))[0]
        if metrics is None:
            return None
        metrics |= reward_metrics(batch.groups) | staleness_metrics(batch.groups, version=self.step)
        metrics |= dict(self.rollouts.endings) | {
            "timing/wait": began - waiting_since,
            "timing/train": time.monotonic() - began,
            "timing/step": time.monotonic() - waiting_since,  # until the sync adds its own
            "async/groups_finished_while_training": self.rollouts.finished_groups - finished_before,
            "async/groups_dropped": self.rollouts.dropped_groups,
        }
        self.rollouts.endings.clear()
        self.step += 1
        for ticket in batch.tickets:
            self.rollouts.settle(ticket, step=self.step)
        self._folder.record_step(self.step, metrics)
        return metrics

    async def _sync(self) -> dict[str, float]:
        self._progress.phase = "syncing weights"
        began = time.monotonic()
        self._syncing = True
        await within(self._config, "sync_sec", f"Weight sync {self.step}", self.weights.sync(self.step))
        self._syncing = False
        self.rollouts.serve_version(self.step)
        metrics = {"timing/sync": time.monotonic() - began}
        if _is_due(self._config.generator.vllm_stats_interval, self.step):
            asking = self.fleet.call_all(self.fleet.engines, "statistics")
            metrics |= engine_metrics(await within(self._config, "sync_sec", "Collecting engine statistics", asking))
        return metrics

    async def _evaluate(self) -> None:
        """No sync happens meanwhile, so it measures exactly this step's weights."""
        row = self._folder.last_row
        if self._val_tasks and not (row.get("step") == self.step and "eval/tasks" in row):
            self._progress.phase = "evaluating"
            began = time.monotonic()
            groups = await self._dispatcher.evaluate(self._val_tasks, self.step)
            metrics = evaluation_metrics(groups) | {"timing/eval": time.monotonic() - began}
            self._folder.record_step(self.step, metrics)
            self._progress.record_step(self.step, metrics)

    async def _export(self) -> None:
        folder = self._folder.export_folder(self.step)
        if self._exported_step != self.step:
            self._progress.phase = "exporting"
            exporting = self.fleet.call_all(self.fleet.ranks, "export", folder)
            await within(self._config, "learner_sec", "The export", exporting)
            self._progress.exported, self._exported_step = folder, self.step

    def _show_load(self, trials_in_flight: int) -> None:
        self._progress.trials_in_flight, self._progress.buffered = trials_in_flight, self.rollouts.ledger.buffered

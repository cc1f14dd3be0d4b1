"""The one training loop: take a batch, train on it, sync the weights, and record the step.

Synchronous reinforcement learning is this loop at staleness 0, and fine-tuning is this loop over other batches.
"""

import asyncio

from skyrl_core.publishing.publisher import Publisher
from skyrl_core.training.batch_keeper import BatchKeeper
from skyrl_core.training.batch_source import BatchSource, is_due
from skyrl_core.training.best_export import BestExport
from skyrl_core.training.context import RunContext
from skyrl_core.training.exporting import Exporter
from skyrl_core.training.policy import Policy
from skyrl_core.training.resume import ResumePoint
from skyrl_core.training.saving import Saver
from skyrl_core.training.watchdog import check_whole_run


class TrainingLoop[Batch]:
    """Trains the policy on a source's batches, with evaluations, exports and checkpoints at their intervals."""

    def __init__(
        self, context: RunContext, policy: Policy, publisher: Publisher, source: BatchSource[Batch], start: ResumePoint
    ) -> None:
        self.policy = policy
        self.began_training = False
        self._context = context
        self._trainer = context.config.trainer
        self._source = source
        self._saver = Saver(context.config, policy.fleet.learner, context.folder, source.position, start)
        self._exporter = Exporter(context, policy, publisher)
        self._best_export = BestExport(context, policy, start)
        self._keeper = BatchKeeper(self._trainer, context.folder, start)
        self._update_task: asyncio.Task[dict[str, float] | None] | None = None
        self._final_checkpoint: asyncio.Task[None] | None = None

    async def run(self) -> str:
        """Trains until the batches end, and returns why they did. Cancelling it takes a checkpoint."""
        try:
            async with self._source.running():
                self.began_training = True
                await self._train()
                await self._finish()
            check_whole_run(self._context.config, self._context.folder.rows.values())
            return self._source.ending()
        except asyncio.CancelledError:
            if self.began_training and self._trainer.ckpt_interval > 0:
                deadline = self.policy.fleet.deadlines.learner
                saving = deadline.wait("The last checkpoint", self._save_after_interruption())
                self._final_checkpoint = asyncio.create_task(saving)  # a task, so that a second Ctrl-C can cancel it
                await self._final_checkpoint
            raise
        finally:
            await self._close()

    def skip_final_checkpoint(self) -> None:
        """Gives up the checkpoint that an interruption is waiting for, and an export under way."""
        self._exporter.give_up()
        if self._final_checkpoint:
            self._final_checkpoint.cancel()

    async def _train(self) -> None:
        """Waits for a batch, the learner, then the sync. Rollouts go on meanwhile, within the staleness bound."""
        trainer = self._trainer
        self._context.progress.total_steps = self._source.total_steps
        self._context.progress.step = self.policy.step
        while True:
            # These come before a step, so that a resume makes up for any that a crash after its checkpoint has cost.
            if not self._source.exhausted:
                await self._evaluate_and_export_if_due()
            batch = await self._source.next_batch()
            if batch is None:
                return
            # Sleeping engines would hold an evaluation's episodes for the whole step, and so spoil their time limits.
            if trainer.eval_holds_training or self.policy.step == 0 or self._context.layout.engines_sleep:
                await self._source.wait_for_evaluation()
            async with self.policy.lock:
                await self._step(batch)
                self._saver.check()  # raises if an earlier checkpoint has failed in the background
                self._exporter.check()
                if is_due(trainer.ckpt_interval, self.policy.step):
                    await self._save()

    async def _save(self) -> None:
        """Begins a checkpoint. An earlier step's export must be whole first, since a resume could not make it up."""
        await self._exporter.wait()
        await self._saver.save(self.policy.step)

    async def _finish(self) -> None:
        """Takes the last checkpoint, exports the model, and evaluates it."""
        trainer = self._trainer
        if trainer.ckpt_interval > 0:
            await self._save()
        await self._exporter.export()  # first, so that a failed evaluation cannot cost the model
        await self._source.wait_for_evaluation()
        if trainer.eval_interval > 0:
            await self._evaluate()
            await self._source.wait_for_evaluation()
        await self._saver.wait()

    async def _evaluate_and_export_if_due(self) -> None:
        step = self.policy.step
        if step == 0:
            if self._trainer.eval_before_train:
                await self._evaluate()
            return
        if is_due(self._trainer.eval_interval, step):
            await self._evaluate()
        if is_due(self._trainer.hf_save_interval, step):
            await self._exporter.begin()

    async def _evaluate(self) -> None:
        """Begins an evaluation. To keep the best export it waits for the score, while the weights are still those."""
        await self._source.evaluate()
        if self._trainer.keep_best_export:
            await self._source.wait_for_evaluation()
            await self._best_export.consider()

    async def _step(self, batch: Batch) -> None:
        """Updates the weights, syncs them, and records the step's metrics."""
        # Shielded, because only the ranks can say whether an interrupted update has happened.
        self._update_task = asyncio.create_task(self._update_weights(batch))
        metrics = await asyncio.shield(self._update_task)
        assert metrics is not None, "only an interruption abandons a step"
        metrics |= await self._source.sync_weights(batch)
        self._context.record_step(self.policy.step, metrics)
        self._source.after_step(metrics)

    async def _update_weights(self, batch: Batch) -> dict[str, float] | None:
        """Trains on the batch, counts the step and returns its metrics. An abandoned step does none of that."""
        plan = await self._source.plan(batch)
        await self._keeper.before_step(plan)
        learner_metrics = await self.policy.train(plan)
        if learner_metrics is None:
            return None
        # Nothing is awaited until the step is on record, so a checkpoint finds it, the data and the log in agreement.
        metrics = self._source.measure(batch, plan, learner_metrics)
        self.policy.step += 1
        self._source.mark_trained(batch)
        self._context.folder.record_step(self.policy.step, metrics)
        await self._keeper.after_step(self.policy.step, plan, metrics)
        return metrics

    async def _save_after_interruption(self) -> None:
        """Lets the running update end or abandons it, and then writes a checkpoint."""
        self._context.progress.phase = "writing a checkpoint; Ctrl-C again gives it up"
        self.policy.abandon_step()
        await self._source.drain(self._update_task)
        await self._saver.save(self.policy.step)  # waits for no export, since the job may have little time left
        await self._saver.wait()

    async def _close(self) -> None:
        """Ends the actors, and then gives the untrained data its fate."""
        self._context.progress.phase = "stopping"
        if self._update_task:
            self._update_task.cancel()
        try:
            await self._saver.close(finish=self._final_checkpoint is None)
            await self._exporter.close()
        finally:
            await self.policy.fleet.close()
            self._source.close()
            self._keeper.close()
            self._context.folder.empty_spool()

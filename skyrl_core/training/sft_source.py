"""The batches of supervised fine-tuning: examples in a seeded order, in which epochs follow without a gap."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import batched, count, islice
from typing import Any, NamedTuple

from skyrl_core.data.examples import Examples
from skyrl_core.data.token_cache import Example
from skyrl_core.errors import RunError
from skyrl_core.scheduling.batch import RankPlan, scheduled_rates
from skyrl_core.storage.spool import write_group
from skyrl_core.training.batch_plans import plan_batch
from skyrl_core.training.batch_source import StepPlan
from skyrl_core.training.context import RunContext
from skyrl_core.training.policy import Policy
from skyrl_core.training.resume import ResumePoint
from skyrl_core.training.saving import DataPosition
from skyrl_core.trajectory import Group, GroupSummary

_MAX_IDLE_STEPS = 5
# These compare the learner with an engine, and fine-tuning has none.
_SAMPLING_METRICS = ("policy/logprob_gap", "policy/importance_weight", "policy/clip_fraction")


class _Update(NamedTuple):
    """Each rank's share of one update, and the spooled examples that it trains."""

    plans: list[list[RankPlan]]
    group: GroupSummary


class SftSource:
    """The `BatchSource` of supervised fine-tuning."""

    def __init__(self, context: RunContext, policy: Policy, start: ResumePoint, examples: Examples) -> None:
        trainer = context.config.trainer
        self._context = context
        self._trainer = trainer
        self._policy = policy
        self._examples = examples
        self._used = start.checkpoint.state.admitted if start.checkpoint else 0
        self._upcoming = islice(self._shuffled_epochs(), self._used, None)
        self._idle_steps = 0
        unused = max(len(examples.train) * trainer.epochs - self._used, 0)
        self.total_steps = policy.step + unused // trainer.train_batch_size
        if trainer.max_steps:
            self.total_steps = min(self.total_steps, trainer.max_steps)

    @property
    def exhausted(self) -> bool:
        """Whether all the planned steps are done."""
        return self._policy.step >= self.total_steps

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Records the rows that were left out, and starts the learner. Nothing runs in the background."""
        record = {"rows": self._examples.left_out, "unread": dict(self._examples.unread)}
        self._context.folder.write_json("left_out.json", record)
        self._context.progress.phase = "starting the learner"
        await self._policy.start()
        yield

    async def next_batch(self) -> list[Example] | None:
        """Returns the next examples of the seeded order, or None after the last step."""
        return None if self.exhausted else list(islice(self._upcoming, self._trainer.train_batch_size))

    async def plan(self, batch: list[Example]) -> StepPlan:
        """Spools the examples, and divides them among the ranks for one update."""
        began = time.monotonic()
        update = await self._spool(batch)
        rates = scheduled_rates(self._trainer, self._policy.step + 1, self.total_steps)
        return StepPlan(update.plans, rates, began, [update.group], rows=[example.place for example in batch])

    def measure(self, batch: list[Example], plan: StepPlan, learner_metrics: dict[str, float]) -> dict[str, float]:
        """Returns the learner's metrics, with its loss as `sft/loss`, and the step's time."""
        metrics = {name: value for name, value in learner_metrics.items() if name not in _SAMPLING_METRICS}
        metrics["sft/loss"] = metrics.pop("policy/loss")
        seconds = time.monotonic() - plan.began
        return metrics | {"timing/step": seconds, "timing/train": seconds}

    def mark_trained(self, batch: list[Example]) -> None:
        """Moves the position past the batch's examples."""
        self._used += len(batch)

    async def sync_weights(self, batch: list[Example]) -> dict[str, float]:
        """Does nothing, since nothing samples from the weights."""
        return {}

    def after_step(self, metrics: dict[str, float]) -> None:
        """Raises if several steps in a row, or all of a short run, have made no update."""
        self._idle_steps = 0 if metrics["policy/updated"] else self._idle_steps + 1
        if self._idle_steps in (_MAX_IDLE_STEPS, self.total_steps):
            raise RunError(f"The last {self._idle_steps} step(s) made no update: the gradient was not finite")

    async def evaluate(self) -> None:
        """Records the loss on the validation examples. It needs the ranks, so training waits."""
        step = self._policy.step
        if not self._examples.val or "eval/loss" in self._context.folder.rows.get(step, {}):
            return
        self._context.progress.phase = "evaluating"
        fleet = self._policy.fleet
        began = time.monotonic()
        logprob_sums = []
        tokens = 0
        for examples in batched(self._examples.val, self._trainer.train_batch_size):
            update = await self._spool(examples)
            scoring = fleet.learner.mean_logprob([plan for (plan,) in update.plans])
            trained_tokens = sum(summary.trained_tokens for summary in update.group.episodes)
            logprob_sums.append(trained_tokens * await fleet.deadlines.learner.wait("Validation", scoring))
            tokens += trained_tokens
        loss = -math.fsum(logprob_sums) / tokens
        self._context.record_step(step, {"eval/loss": loss, "timing/eval": time.monotonic() - began})

    async def wait_for_evaluation(self) -> None:
        """Returns at once, since `evaluate` leaves nothing running."""

    def position(self) -> DataPosition:
        """Returns how many examples have been trained."""
        return DataPosition(admitted=self._used)

    async def drain(self, update: asyncio.Task[Any] | None) -> None:
        """Waits for the interrupted update, which is all that the ranks can be doing."""
        if update:
            await update

    def ending(self) -> str:
        """Says that all steps were trained, since examples never run out early."""
        return f"trained all {self.total_steps} steps"

    def close(self) -> None:
        """Does nothing, since examples have no fate to record."""

    def _shuffled_epochs(self) -> Iterator[Example]:
        examples = self._examples.train
        for epoch in count():
            yield from random.Random(f"{self._trainer.seed}/{epoch}").sample(examples, len(examples))

    async def _spool(self, examples: Sequence[Example]) -> _Update:
        """Writes the examples for the ranks to read, and plans each rank's share of the mean over their tokens."""
        context = self._context
        path = context.folder.spool / "batch.msgpack"
        episodes = [self._examples.episode(example) for example in examples]
        await asyncio.to_thread(write_group, path, Group(epoch=0, task="", episodes=episodes))
        group = GroupSummary([episode.summary() for episode in episodes], oldest_version=None, path=str(path))
        return _Update(plan_batch([group], context.config, context.model, context.layout), group)

"""Keeps the rollout workers as busy as the ledger allows, and hands out batches."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skyrl_core.config.schema import Config
from skyrl_core.errors import RunError
from skyrl_core.files import link_or_copy
from skyrl_core.rollout.worker import GroupRequest
from skyrl_core.scheduling.ledger import Ledger
from skyrl_core.tracking.checkpoints import Checkpoint, OpenGroup
from skyrl_core.tracking.metrics import error_counts
from skyrl_core.tracking.run_folder import RunFolder
from skyrl_core.training.dispatcher import Dispatcher
from skyrl_core.trajectory import GroupSummary, Task, Ticket

# Refilling stops after this many dropped groups in a row, or two batches' worth if that is more.
_MOST_DROPS_IN_A_ROW = 16


@dataclass(frozen=True)
class Batch:
    tickets: list[Ticket]
    groups: list[GroupSummary]


class Rollouts:
    def __init__(self, config: Config, dispatcher: Dispatcher, folder: RunFolder, tasks: Sequence[Task]) -> None:
        self._config, self._dispatcher, self._folder, self._tasks = config, dispatcher, folder, tasks
        trainer = config.trainer
        self.ledger = Ledger(
            tasks=len(tasks),
            epochs=trainer.epochs,
            batch_size=trainer.train_batch_size,
            max_steps=trainer.max_steps,
            max_staleness=config.max_staleness,
            max_running=trainer.fully_async.num_parallel_generation_workers,
            seed=trainer.seed,
        )
        self._unsettled: dict[Ticket, GroupSummary | None] = {}
        self._group_ended, self._place_freed = asyncio.Event(), asyncio.Event()
        self._drops_in_a_row = 0
        self._errors_in_a_row: Counter[str] = Counter()
        self.finished_groups = self.dropped_groups = 0
        self.endings: Counter[str] = Counter()  # of training groups, dropped ones too, until the loop clears it

    def restore(self, checkpoint: Checkpoint, keeps_groups: bool) -> None:
        state = checkpoint.state
        for group in state.open_groups:
            summary, file = group.summary if keeps_groups else None, self._spool_file(group.ticket)
            if summary:
                link_or_copy(checkpoint.folder / str(summary.path), file)
            self._unsettled[group.ticket] = summary and replace(summary, path=str(file))
        finished = {ticket: summary is not None for ticket, summary in self._unsettled.items()}
        dropped = self.ledger.restore(state.step, state.admitted, finished)
        self.dropped_groups = state.dropped_groups + len(dropped)
        for ticket in dropped:
            self.settle(ticket, reason="limits_changed")

    def open_groups(self) -> list[OpenGroup]:
        """Those without a fate, which includes a batch that is taken and not yet trained."""
        return [OpenGroup(ticket, summary) for ticket, summary in self._unsettled.items()]

    async def run(self) -> None:
        """Starts groups until cancelled. It waits for a free place, which a sync or a group's end brings."""
        async with asyncio.TaskGroup() as groups:
            for reissued in [ticket for ticket, summary in self._unsettled.items() if summary is None]:
                groups.create_task(self._play_for_training(reissued))
            while True:
                self._place_freed.clear()
                while ticket := self.ledger.admit():
                    self._unsettled[ticket] = None
                    groups.create_task(self._play_for_training(ticket))
                await self._place_freed.wait()

    def serve_version(self, version: int) -> None:
        self.ledger.version = version
        self._place_freed.set()

    async def next_batch(self) -> Batch | None:
        """Waits for running groups, each of which has a deadline. None means that no batch will come."""
        while not self.ledger.exhausted:
            self._group_ended.clear()
            if tickets := self.ledger.take_batch():
                return Batch(tickets, [group for ticket in tickets if (group := self._unsettled[ticket])])
            await self._group_ended.wait()
        if not self.ledger.steps_taken:
            raise self._starved()
        return None

    def settle(self, ticket: Ticket, *, step: int | None = None, reason: str | None = None) -> None:
        """Records the group's one fate: trained in `step`, or dropped for `reason`."""
        group = self._unsettled.pop(ticket)
        self._folder.record_group(ticket.epoch, self._tasks[ticket.task].id, group, step, reason)
        self._spool_file(ticket).unlink(missing_ok=True)

    def close(self) -> None:
        """Whatever has not been trained, an unfinished step's batch included, is dropped."""
        self.ledger.close()
        for ticket in list(self._unsettled):
            self.settle(ticket, reason="run_ended")

    def _spool_file(self, ticket: Ticket) -> Path:
        return self._folder.spool / f"{ticket.number}.msgpack"

    async def _play_for_training(self, ticket: Ticket) -> None:
        episodes, task = self._config.generator.n_samples_per_prompt, self._tasks[ticket.task]
        request = GroupRequest(f"train{ticket.number}", ticket.epoch, task, episodes, self._spool_file(ticket))
        group = self._unsettled[ticket] = await self._dispatcher.play(request)
        self.finished_groups += 1
        self.endings += error_counts(group)
        all_masked = all(episode.treatment == "mask" for episode in group.episodes)
        if not all_masked and group.oldest_version is not None:
            self.ledger.finish(ticket)
            self._drops_in_a_row, self._errors_in_a_row = 0, Counter()
        else:
            self.ledger.drop(ticket)
            self.settle(ticket, reason="all_masked" if all_masked else "nothing_sampled")
            self.dropped_groups += 1
            self._drops_in_a_row += 1
            self._errors_in_a_row.update(episode.error for episode in group.episodes if episode.error)
            if self._drops_in_a_row >= max(_MOST_DROPS_IN_A_ROW, 2 * self._config.trainer.train_batch_size):
                raise self._starved()
        self._group_ended.set()
        self._place_freed.set()

    def _starved(self) -> RunError:
        errors = ", ".join(f"{name} ({count})" for name, count in self._errors_in_a_row.most_common(3))
        return RunError(
            f"No batch can be filled: {self.dropped_groups} group(s) were wholly masked or sampled nothing, lately "
            f"after {errors or 'no error'}; see {self._folder.logs}/rollout-*.log"
        )

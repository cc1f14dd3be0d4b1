"""Exports the policy of a step, and has it published. In mid-run, the loop stands still only while it is copied."""

import asyncio
import logging
from pathlib import Path

from skyrl_core.files import replace_folder
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.training.context import RunContext
from skyrl_core.training.policy import Policy
from skyrl_core.training.saving import removed_on_failure, wait_for_reports

logger = logging.getLogger(__name__)


class Exporter:
    """Writes one export at a time, and at most one for each step. Its folder appears only when it is whole."""

    def __init__(self, context: RunContext, policy: Policy, publisher: Publisher) -> None:
        self._context = context
        self._policy = policy
        self._publisher = publisher
        self._step: int | None = None
        # Not a child of the loop, because a signal cancels that, and the export must still be finished.
        self._writing: asyncio.Task[None] | None = None

    async def export(self) -> None:
        """Writes the current weights without a copy of them, and waits for that."""
        await self.wait()
        if self._step != self._policy.step:
            self._step = self._policy.step
            folder = self._context.folder.export_folder(self._step)
            await self._policy.export_to(folder)
            self._announce(folder)

    async def begin(self) -> None:
        """Waits for the export before, and then until the ranks have copied the current weights."""
        if not self._context.config.exports_in_background:
            return await self.export()
        await self.wait()
        policy = self._policy
        self._step = policy.step
        folder = self._context.folder.export_folder(policy.step)
        partial = self._context.folder.begin_export(policy.step)
        reports = [partial / f"rank_{rank}.done" for rank in range(len(policy.fleet.learner.ranks))]
        with removed_on_failure(partial):
            await policy.begin_export(partial, reports)
        finishing = self._finish(folder, partial, reports)
        self._writing = asyncio.create_task(policy.fleet.deadlines.learner.wait(f"Export {policy.step}", finishing))

    async def wait(self) -> None:
        """Waits until the latest export is whole. Cancelling the wait does not cancel the export."""
        if self._writing:
            await asyncio.shield(self._writing)

    def check(self) -> None:
        """Raises if an export has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    def give_up(self) -> None:
        """Ends the export under way."""
        if self._writing:
            self._writing.cancel()

    async def close(self) -> None:
        """Lets the export under way finish. Its failure is only logged, since the run is ending for another reason."""
        if not self._writing:
            return
        if self._context.folder.is_taken_over:
            self.give_up()
        if not self._writing.done():
            self._context.progress.phase = "finishing an export"
        (error,) = await asyncio.gather(self._writing, return_exceptions=True)
        if error:
            logger.warning("The export of step %s is lost: %s", self._step, str(error) or "it was given up")

    async def _finish(self, folder: Path, partial: Path, reports: list[Path]) -> None:
        with removed_on_failure(partial):
            await wait_for_reports(reports, self._policy.fleet.learner.watch_export())
        for report in reports:
            report.unlink()
        folder.parent.mkdir(exist_ok=True)
        await asyncio.to_thread(replace_folder, folder, partial)
        self._announce(folder)

    def _announce(self, folder: Path) -> None:
        self._context.progress.exported = folder
        self._publisher.exported()

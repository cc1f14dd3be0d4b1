"""Exports the policy of a step, and has it published. In mid-run, the loop stands still only while it is copied."""

import asyncio
import shutil
from pathlib import Path

from skyrl_core.files import replace_folder
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.training.context import RunContext
from skyrl_core.training.policy import Policy
from skyrl_core.training.saving import wait_for_reports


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
        if self._context.config.exports_only_adapter:  # which is too small to wait long for
            return await self.export()
        await self.wait()
        policy = self._policy
        self._step = policy.step
        folder = self._context.folder.export_folder(policy.step)
        partial = folder.with_name(f".{folder.name}.partial")
        await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
        partial.mkdir(parents=True)
        reports = [partial / f"rank_{rank}.done" for rank in range(len(policy.fleet.learner.ranks))]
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

    async def close(self, *, finish: bool) -> None:
        """Ends the export under way, or lets it `finish`."""
        if self._writing:
            if not finish:
                self._writing.cancel()
            await asyncio.gather(self._writing, return_exceptions=True)

    async def _finish(self, folder: Path, partial: Path, reports: list[Path]) -> None:
        try:
            await wait_for_reports(reports, self._policy.fleet.learner.watch_export())
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)  # or a full disk could not even take the run's summary
            raise
        for report in reports:
            report.unlink()
        await asyncio.to_thread(replace_folder, folder, partial)
        self._announce(folder)

    def _announce(self, folder: Path) -> None:
        self._context.progress.exported = folder
        self._publisher.exported()

"""The policy under training, as the driver knows it."""

import asyncio
from pathlib import Path

from skyrl_core.runtime.fleet import Fleet
from skyrl_core.runtime.gpu_turns import NoTurnError
from skyrl_core.storage.checkpoints import Checkpoint
from skyrl_core.training.batch_source import StepPlan
from skyrl_core.training.context import RunContext


class Policy:
    """The weights on one fleet's learner: how many steps they have had, and the calls that train and export them."""

    def __init__(self, context: RunContext, fleet: Fleet, resumed: Checkpoint | None) -> None:
        self.fleet = fleet
        self.step = resumed.state.step if resumed else 0
        """The steps so far, which is also the version of the weights."""
        self.lock = asyncio.Lock()
        """Held while the ranks work, so that a new engine's sync comes in between."""
        self._context = context
        self._resumed = resumed
        self._stop_file = context.folder.spool / "stop"

    async def start(self) -> None:
        """Starts the fleet, with the checkpoint's weights if the run resumes."""
        await self.fleet.start(self._resumed.folder / "learner" if self._resumed else None)

    async def train(self, plan: StepPlan) -> dict[str, float] | None:
        """Has the ranks take a step, and returns its metrics. None means that it was abandoned."""
        self._context.progress.phase = "training"
        try:
            async with self.fleet.turns.for_learner():
                training = self.fleet.learner.train(plan.mini_batches, plan.rates, self._stop_file)
                return await self.fleet.deadlines.learner.wait(f"Step {self.step + 1}", training)
        except NoTurnError:
            return None

    def abandon_step(self) -> None:
        """Asks the ranks to leave the step that they are in, if they still can without a change to the weights."""
        self._stop_file.touch()

    async def export_to(self, folder: Path) -> None:
        """Writes the current weights in Hugging Face's format to this folder."""
        self._context.progress.phase = "exporting"
        async with self.lock, self.fleet.turns.for_export():
            await self.fleet.deadlines.learner.wait("The export", self.fleet.learner.export(folder))

    async def begin_export(self, folder: Path, reports: list[Path]) -> None:
        """Has the ranks copy the current weights, which they then write to this folder in the background."""
        self._context.progress.phase = "exporting"
        async with self.lock, self.fleet.turns.for_export():
            await self.fleet.deadlines.learner.wait("The export", self.fleet.learner.begin_export(folder, reports))

"""Takes checkpoints. The loop stands still only while the state is copied; one is written at a time, behind it."""

import asyncio
import json
import logging
import shutil
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from skyrl_core.config.schema import Config
from skyrl_core.files import checksum, link_or_copy
from skyrl_core.runtime.deadlines import Deadlines
from skyrl_core.runtime.learner_group import LearnerGroup
from skyrl_core.storage.checkpoints import OpenGroup, RunState, write_state
from skyrl_core.storage.run_folder import RunFolder
from skyrl_core.training.entropy_collapse import last_healthy_step
from skyrl_core.training.resume import INPUTS_FILE, ResumePoint
from skyrl_core.trajectory import SourcePosition, Ticket

logger = logging.getLogger(__name__)

_POLL_SEC = 0.2
_LAST_WRITE_SEC = 10


@dataclass(frozen=True)
class DataPosition:
    """The fields of a checkpoint's `RunState` that say how far the data has got."""

    admitted: int
    open_groups: list[OpenGroup] = field(default_factory=list)
    replays: list[Ticket] = field(default_factory=list)
    dropped_groups: int = 0
    task_failures: dict[str, int] = field(default_factory=dict)
    sources: dict[str, SourcePosition] = field(default_factory=dict)


class Saver:
    """Saves the learner's state with the data's position, and commits each checkpoint once it is whole."""

    def __init__(
        self,
        config: Config,
        learner: LearnerGroup,
        folder: RunFolder,
        position: Callable[[], DataPosition],
        start: ResumePoint,
    ) -> None:
        self._config = config
        self._deadline = Deadlines.of(config.trainer.timeouts).learner
        self._learner = learner
        self._folder = folder
        self._position = position
        self._start = start
        self._store = folder.checkpoints
        resumed = start.checkpoint
        self._saved = resumed.state if resumed and self._store.holds(resumed) else None
        # Not a child of the loop, because a signal cancels that, and the checkpoint must still be finished.
        self._saving: asyncio.Task[None] | None = None
        self._copied = asyncio.Event()
        if start.inputs:  # for the next start, which needs them before it reads a checkpoint, and without one too
            folder.write_json(INPUTS_FILE, asdict(start.inputs))

    async def save(self, step: int) -> None:
        """Starts a checkpoint, between steps. It waits for the one before, then until the learner is free again."""
        await self.wait()
        copied = asyncio.Event()
        self._copied = copied
        state = self._state(step)
        held = ExitStack()
        held.enter_context(self._folder.holding_spool())
        self._saving = asyncio.create_task(self._deadline.wait(f"Checkpoint {step}", self._save(state)))
        self._saving.add_done_callback(lambda _: held.close())
        self._saving.add_done_callback(lambda _: copied.set())
        await copied.wait()
        self.check()

    async def wait(self) -> None:
        """Waits until the latest checkpoint is committed. Cancelling the wait does not cancel the checkpoint."""
        if self._saving:
            await asyncio.shield(self._saving)

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._saving and self._saving.done():
            self._saving.result()

    async def close(self, *, finish: bool) -> None:
        """Ends the save under way, or lets it `finish`: a dead engine is no reason to lose what the ranks write."""
        if self._saving:
            if not (finish and self._copied.is_set()):
                self._saving.cancel()
            await asyncio.gather(self._saving, return_exceptions=True)

    def _state(self, step: int) -> RunState:
        """Collects the driver's state. It awaits nothing, so that the ledger and the log agree."""
        folder = self._folder
        folder.flush()
        position = self._position()
        return RunState(
            step=step,
            logged_groups=folder.logged_groups,
            logged_steps=len(folder.rows),
            config=folder.config,
            inputs=self._start.inputs,
            model=self._start.model,
            tasks=self._start.tasks,
            admitted=position.admitted,
            open_groups=position.open_groups,
            replays=position.replays,
            dropped_groups=position.dropped_groups,
            task_failures=position.task_failures,
            sources=position.sources,
        )

    async def _save(self, state: RunState) -> None:
        if self._saved and self._saved.step == state.step:
            # The learner has not changed, but more groups may have finished.
            self._copied.set()
            folder = self._store.folder(state.step)
            state = await _with_groups(replace(state, files=self._saved.files), folder)
            await asyncio.to_thread(write_state, folder, state)
        else:
            partial = self._store.begin()
            with removed_on_failure(partial):
                await self._learner.save(partial / "learner")
                self._copied.set()
                state = await _with_groups(state, partial)
                state = replace(state, files=state.files | await learner_files(self._learner, partial / "learner"))
                healthy = last_healthy_step(self._folder.rows.values())
                keep = self._config.trainer.max_ckpts_to_keep
                await asyncio.to_thread(self._store.commit, partial, state, keep, healthy)
            self._folder.record_checkpoint()
            logger.info("Checkpoint: %s", self._store.folder(state.step))
        self._saved = state


@contextmanager
def removed_on_failure(folder: Path) -> Iterator[None]:
    """Deletes a half-written folder if the block fails, or a full disk could not even take the run's summary."""
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


async def learner_files(learner: LearnerGroup, folder: Path) -> dict[str, str]:
    """Waits for a save's checksums."""
    reports = [folder / f"rank_{rank}.json" for rank in range(len(learner.ranks))]
    await wait_for_reports(reports, learner.watch())
    return {f"learner/{name}": value for report in reports for name, value in json.loads(report.read_text()).items()}


async def wait_for_reports(reports: Sequence[Path], watch: Coroutine[Any, Any, NoReturn]) -> None:
    """Waits for a file of each rank, unless `watch` raises first. The ranks answer no call while they train."""
    watching = asyncio.create_task(watch)
    try:
        while not all(report.exists() for report in reports):
            await asyncio.wait([watching], timeout=_POLL_SEC)
            if watching.done():
                watching.result()
    finally:
        watching.cancel()


async def _with_groups(state: RunState, folder: Path) -> RunState:
    """Puts the finished groups into the checkpoint. Named by content, they never replace one that it needs."""
    (folder / "groups").mkdir(exist_ok=True)
    groups = []
    files = dict(state.files)
    for group in state.open_groups:
        if group.summary:
            source = Path(str(group.summary.path))
            value = await asyncio.to_thread(checksum, source)
            name = f"groups/{group.ticket.number}-{value[-8:]}.msgpack"
            if name not in files:
                await _write_to_the_end(source, folder / name)
                files[name] = value
            group = OpenGroup(group.ticket, replace(group.summary, path=name))
        groups.append(group)
    return replace(state, open_groups=groups, files=files)


async def _write_to_the_end(source: Path, target: Path) -> None:
    """Copies a file, and waits for that even if cancelled: the thread must not write into a folder being removed."""
    writing = asyncio.create_task(asyncio.to_thread(link_or_copy, source, target))
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.wait([writing], timeout=_LAST_WRITE_SEC)
        raise

"""The life of every job: progress, run folder, Ray, layout, signals and summary. Checks come before the first actor."""

import asyncio
import logging
import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from skyrl_core.config.schema import Config
from skyrl_core.config.variables import export
from skyrl_core.errors import RunError, UserError, first_cause
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import plan_layout
from skyrl_core.placement.roles import Roles
from skyrl_core.process import STOP_SIGNALS, noting_signals
from skyrl_core.runtime.backend import ActorBackend
from skyrl_core.runtime.fleet import Fleet
from skyrl_core.runtime.forks.starting import actor_launcher
from skyrl_core.runtime.ray_cluster import ray_cluster
from skyrl_core.storage.checkpoints import Checkpoint
from skyrl_core.storage.run_folder import RunFolder, Status
from skyrl_core.storage.summary import SummaryWriter
from skyrl_core.tracking.progress import Progress
from skyrl_core.tracking.trackers import tracking
from skyrl_core.training.context import RunContext

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobNeeds:
    """What a job asks of the shell, once it has read and checked its inputs."""

    roles: Roles
    model: ModelSource
    folder: RunFolder
    """The shell creates it, once the roles are known to fit."""
    checkpoint: Checkpoint | None = None
    """A folder that holds an earlier start is cut back to this."""
    trackers: Sequence[str] = ()


class Ending(NamedTuple):
    """How a job has ended, as `summary.json` says it."""

    status: Status
    reason: str


class Job(ABC):
    """One kind of job. The shell calls `prepare`, `set_up`, `run` and `conclude`, in that order."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def prepare(self, progress: Progress) -> JobNeeds | None:
        """Reads the inputs and makes every check that needs no cluster. None means that nothing is left to do."""

    def set_up(self, context: RunContext) -> None:  # noqa: B027
        """Says what is about to run, and builds what `run` needs. The run's folder exists by now."""

    @abstractmethod
    async def run(self, context: RunContext) -> str:
        """Does the work, and returns why it ended. A signal cancels it."""

    @abstractmethod
    def conclude(self, context: RunContext, ending: Ending, stop_signals: Sequence[int]) -> None:
        """Tells the user of the end, once the actors have gone. `stop_signals` grows with each late signal."""

    @property
    def runs_engines(self) -> bool:
        """Whether the job is likely to run vLLM, whose import can then begin while `prepare` is still at work."""
        return self.config.generator.run_engines_locally and not self.config.sft.enabled

    @property
    def trained_steps(self) -> int:
        """The steps that the run has trained, for its summary."""
        return 0

    def skip_final_checkpoint(self) -> None:  # noqa: B027
        """Answers a second Ctrl-C. Only training has anything to give up."""


def run_in_shell(job: Job) -> Status:
    """Runs a job, or raises `UserError` if it cannot start. Once it has started, its end is in `summary.json`."""
    export(job.config.variables)
    with Progress(job.config.trainer.log_level) as progress, ExitStack() as until_the_end:
        launcher = until_the_end.enter_context(actor_launcher(job.config, with_engines=job.runs_engines))
        try:
            needs = job.prepare(progress)
        except OSError as error:
            raise UserError(str(error)) from None
        if needs is None:
            return "completed"
        progress.phase = "starting Ray"
        with ray_cluster(uses_gpus=job.config.device != "cpu", launcher=launcher) as backend:
            context = _prepare_run_dir(job.config, needs, backend, progress)
            job.set_up(context)
            summary = SummaryWriter(needs.folder)
            with tracking(list(needs.trackers), needs.folder.path):
                ending = asyncio.run(_run_until_signal(job, context))
                # From here on a scheduler's signal is only noted, so that it cannot cost the summary or the report.
                stop_signals = until_the_end.enter_context(noting_signals(set(STOP_SIGNALS) - {signal.SIGINT}))
                status, reason = summary.write(ending.status, job.trained_steps, ending.reason)
                ending = Ending(status, reason)
            if ending.status == "failed":
                _copy_ray_logs(backend, needs.folder)
        job.conclude(context, ending, stop_signals)
    return ending.status


@asynccontextmanager
async def closing_fleet(fleet: Fleet, progress: Progress) -> AsyncIterator[Fleet]:
    """Ends the fleet's actors, however the body ends."""
    try:
        yield fleet
    finally:
        progress.phase = "stopping"
        await fleet.close()


def folder_of_its_own(config: Config, run_name: str | None = None) -> RunFolder:
    """Returns a run folder without the recipe's checkpoint and export paths, which a running training may be using."""
    return RunFolder(config, name=run_name, uses_ckpt_path=False, uses_export_path=False)


def _prepare_run_dir(config: Config, needs: JobNeeds, backend: ActorBackend, progress: Progress) -> RunContext:
    """Lays the roles out on the cluster, and makes the run's folder only once they are known to fit."""
    folder = needs.folder
    nodes = backend.nodes(needs.model.folders)
    layout = plan_layout(config, nodes, needs.model, needs.roles)
    folder.create(needs.checkpoint)
    if len(nodes) > 1:
        # This raises unless every node sees the markers: a folder on a node's own disk may have the same path.
        backend.nodes([str(marker) for marker in folder.markers])
    progress.log_to(folder.logs)
    logger.info("Run folder: %s", folder.path)
    for line in layout.memory_lines:
        logger.info("Predicted memory: %s", line)
    for line in layout.memory_warnings:
        logger.warning(line)
    return RunContext(config, needs.model, layout, backend, folder, progress)


def _copy_ray_logs(backend: ActorBackend, folder: RunFolder) -> None:
    if backend.logs:
        with suppress(OSError):  # Ray may rotate a log as we copy it
            shutil.copytree(backend.logs, folder.logs / "ray", dirs_exist_ok=True)


async def _run_until_signal(job: Job, context: RunContext) -> Ending:
    """Runs the job. The first stop signal cancels it, and a further Ctrl-C gives up its last checkpoint."""
    work = asyncio.create_task(job.run(context))
    received: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        if not received:  # a second cancellation would cut short the clean-up, which has deadlines of its own
            received.append(number)
            work.cancel()
        elif number == signal.SIGINT:
            job.skip_final_checkpoint()

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup must keep working
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    await asyncio.wait([work])
    if work.cancelled() and received:
        return Ending("interrupted", f"received {received[0].name}")
    error = asyncio.CancelledError() if work.cancelled() else work.exception()
    if error is None:
        return Ending("completed", work.result())
    logging.getLogger().error("The run failed", exc_info=error)  # the traceback goes to logs/driver.log only
    cause = first_cause(error)
    is_expected = isinstance(cause, RunError | UserError)
    return Ending("failed", str(cause) if is_expected else f"{type(cause).__name__}: {cause}")

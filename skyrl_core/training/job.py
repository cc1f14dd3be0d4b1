"""A run from its config to its summary. Every check comes before the first actor."""

import asyncio
import logging
import shutil
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from skyrl_core.config.schema import Config
from skyrl_core.config.support import notices
from skyrl_core.errors import RunError, UserError, first_cause
from skyrl_core.process import STOP_SIGNALS, stop_phoning_home
from skyrl_core.rollout.environment import environment_class
from skyrl_core.tracking.progress import Progress
from skyrl_core.tracking.run_folder import RunFolder, Status
from skyrl_core.training.layout import plan_layout
from skyrl_core.training.model_source import find_model
from skyrl_core.training.ray_cluster import cluster_nodes, ray_cluster

if TYPE_CHECKING:
    from skyrl_core.training.loop import TrainingLoop

logger = logging.getLogger(__name__)


def run_job(config: Config) -> Status:
    """Raises `UserError` if the run cannot start. Once it has started, its end is in `summary.json`."""
    stop_phoning_home()
    environment = environment_class(config)
    try:
        folder = RunFolder(config)
        train_tasks, val_tasks = environment.load_tasks(config, "train"), environment.load_tasks(config, "val")
    except OSError as error:
        raise UserError(str(error)) from None
    trainer = config.trainer
    if len(train_tasks) * trainer.epochs < trainer.train_batch_size:
        raise UserError(
            f"{len(train_tasks)} task(s) over trainer.epochs={trainer.epochs} cannot fill one batch of "
            f"trainer.train_batch_size={trainer.train_batch_size}"
        )
    with Progress(trainer.log_level) as progress:
        model = find_model(config)
        progress.phase = "starting Ray"
        with ray_cluster() as ray_logs:
            from skyrl_core.training.loop import TrainingLoop  # imports Ray, which must be set up first

            layout = plan_layout(config, cluster_nodes([model.folder]), model)
            folder.create()
            progress.log_to(folder.logs)
            logger.info("Run folder: %s", folder.path)
            logger.info(
                f"{trainer.policy.model.path} on {layout.device}: {config.learner_ranks} learner rank(s), "
                f"{config.generator.num_inference_engines} {layout.engine_dtype} engine(s), "
                f"sync over {layout.transport}, {len(train_tasks)} training and {len(val_tasks)} validation tasks"
            )
            for notice in notices(config, on_cpu=layout.device == "cpu", validates=bool(val_tasks)):
                logger.warning(notice)
            loop = TrainingLoop(config, model, layout, train_tasks, val_tasks, folder, progress)
            status, reason = asyncio.run(_run_to_end(loop))
            folder.record_end(status, loop.step, reason)
            if status == "failed" and ray_logs:
                with suppress(OSError):  # Ray may rotate a log as we copy it
                    shutil.copytree(ray_logs, folder.logs / "ray", dirs_exist_ok=True)
        progress.conclude(status, reason, folder.path)
    return status


async def _run_to_end(loop: "TrainingLoop") -> tuple[Status, str]:
    work = asyncio.create_task(loop.run())
    received: list[signal.Signals] = []

    def stop(number: signal.Signals) -> None:
        if not received:  # a second cancellation would cut short the clean-up, which has deadlines of its own
            received.append(number)
            work.cancel()

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup must keep working
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([work])
    if work.cancelled() and received:
        return "interrupted", f"received {received[0].name}"
    if error := asyncio.CancelledError() if work.cancelled() else work.exception():
        logging.getLogger().error("The run failed", exc_info=error)  # the traceback goes to logs/driver.log only
        error = first_cause(error)
        return "failed", str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
    planned = loop.rollouts.ledger.total_steps
    if loop.step < planned:
        return "completed", f"the tasks ran out after {loop.step} of {planned} steps, because groups were dropped"
    return "completed", f"trained all {planned} steps"

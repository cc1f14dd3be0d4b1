"""What the user sees: plain lines, a live status under them on a terminal, and nothing from libraries."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import Self, TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.text import Text

from skyrl_core.errors import UserError
from skyrl_core.tracking.metrics import describe_missing, describe_validation, is_evaluated, why_no_update
from skyrl_core.tracking.output import Output

logger = logging.getLogger(__name__)

_SHOWN = {
    "sft/loss": "loss {:.4f}",
    "eval/loss": "validation loss {:.4f}",
    "policy/entropy": "entropy {:.3f}",
    "policy/grad_norm": "gradient norm {:.3g}",
    "async/staleness_max": "staleness {:.0f}",
    "timing/step": "{:.1f} s",
}


class _ConsoleHandler(logging.Handler):
    """Prints log records above the live status, with warnings in yellow and errors in red."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = ""
        if record.levelno >= logging.ERROR:
            style = "red"
        elif record.levelno == logging.WARNING:
            style = "yellow"
        self._console.print(Text(record.getMessage(), style), soft_wrap=True)


class _LogFile(logging.FileHandler):
    """A log file. If it cannot be written, as on a full disk, that is reported once and does not end the run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8")
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            with suppress(OSError):
                print(f"{self.baseFilename} cannot be written: {error.strerror}", file=sys.stderr)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class Progress:
    """A job's console and log files, for as long as it is entered.

    The job sets `phase`, `step`, `total_steps` and `load` for the live status, and `exported` for the last lines.
    """

    def __init__(self, log_level: str) -> None:
        self.phase = "reading the tasks, the model and any checkpoint"
        self.total_steps = 0
        self.load: Callable[[], dict[str, int]] = dict
        self.exported: Path | None = None
        self._began = time.monotonic()
        self.step = 0
        self._reward = ""
        self._step_times: list[float] = []
        self._evaluations: dict[int, str] = {}
        self._console = Console(file=cast(TextIO, Output()))
        self._live = Live(get_renderable=self.status, console=self._console, transient=True, refresh_per_second=2)
        self._ours = logging.getLogger("skyrl_core")
        self._ours.setLevel(log_level)
        self._early = BufferingHandler(10_000)  # until there is a folder to log to
        self._handlers: list[tuple[logging.Logger, logging.Handler]] = []

    def __enter__(self) -> Self:
        self._attach(self._ours, _ConsoleHandler(self._console))
        self._attach(self._ours, self._early)
        self._attach(logging.getLogger(), logging.NullHandler())
        logging.captureWarnings(True)
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        logging.captureWarnings(False)
        for target, handler in self._handlers:
            target.removeHandler(handler)
            handler.close()

    def log_to(self, logs: Path) -> None:
        """Starts the log files, with the lines so far. `train.log` gets our lines; `driver.log` also the libraries'."""
        for target, name in ((self._ours, "train.log"), (logging.getLogger(), "driver.log")):
            try:
                handler = _LogFile(logs / name)
            except OSError as error:
                raise UserError(f"The run's log cannot be opened: {error}") from None
            self._attach(target, handler)
            for record in self._early.buffer:
                handler.handle(record)
        self._ours.removeHandler(self._early)

    def _attach(self, target: logging.Logger, handler: logging.Handler) -> None:
        target.addHandler(handler)
        self._handlers.append((target, handler))

    def record_step(self, step: int, metrics: dict[str, float]) -> None:
        """Prints a step's line, and notes its reward and its time for the status and the last lines."""
        self.step = max(step, self.step)
        parts = []
        if "reward/avg_raw_reward" in metrics:
            self._reward = f"reward {metrics['reward/avg_raw_reward']:.3f}"
            if metrics.get("reward/masked_episodes") or metrics.get("reward/lost_in_dropped_groups"):
                self._reward += f" ({describe_missing(metrics, 'reward')})"
            parts.append(self._reward)
            # A restart that trains this step again has undone the weights that later evaluations met.
            self._evaluations = {earlier: text for earlier, text in self._evaluations.items() if earlier < step}
        if "timing/step" in metrics:
            self._step_times.append(metrics["timing/step"])
        parts += [form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics]
        if is_evaluated(metrics):
            self._evaluations[step] = describe_validation({"step": step, **metrics})
            parts.append(f"validation reward {self._evaluations[step]}")
        logger.info("Step %d/%d: %s", step, self.total_steps, ", ".join(parts))
        if metrics.get("policy/updated") == 0:
            logger.warning("Step %d made no update: %s", step, why_no_update(metrics))

    def status(self) -> Text:
        """Returns the live status: the time so far, the step, the load, the time left and the phase."""
        parts = []
        if self.total_steps:
            parts.append(f"step {self.step}/{self.total_steps}")
            if self._reward:
                parts.append(self._reward)
        parts += [f"{name} {count}" for name, count in self.load().items()]
        if self._step_times:
            parts.append(f"{_clock(fmean(self._step_times[-10:]) * (self.total_steps - self.step))} left")
        return Text(" | ".join([_clock(time.monotonic() - self._began), *parts, self.phase]), "bold cyan")

    def conclude(self, status: str, reason: str, run_dir: Path) -> None:
        """Prints how the run ended, its first and last validation reward, and where its files are."""
        self._live.stop()
        self._ours.setLevel(logging.INFO)  # the result is shown at any log level
        level = logging.ERROR if status == "failed" else logging.INFO
        logger.log(level, "Run %s after %s: %s", status, _clock(time.monotonic() - self._began), reason)
        if self._evaluations:
            for step in sorted({min(self._evaluations), max(self._evaluations)}):
                when = f"after step {step}" if step else "before training"
                logger.info("Validation reward %s: %s", when, self._evaluations[step])
        if self.exported:
            logger.info("Model: %s", self.exported)
        logger.info("Metrics, trials and logs: %s", run_dir)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

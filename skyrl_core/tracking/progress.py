"""What the user sees: plain lines, a live status under them on a terminal, and nothing from libraries."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from skyrl_core.tracking.metrics import why_no_update

logger = logging.getLogger(__name__)

_SHOWN = {
    "reward/avg_raw_reward": "reward {:.3f}",
    "sft/loss": "loss {:.4f}",
    "eval/loss": "validation loss {:.4f}",
    "policy/entropy": "entropy {:.3f}",
    "policy/grad_norm": "gradient norm {:.3g}",
    "async/staleness_max": "staleness {:.0f}",
    "timing/step": "{:.1f} s",
    "eval/avg_reward": "validation reward {:.3f}",
}
_SHOWN_UNLESS_ZERO = {"reward/masked_episodes": "{:.0f} masked", "eval/masked_episodes": "{:.0f} masked in validation"}


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "red" if record.levelno >= logging.ERROR else "yellow" if record.levelno == logging.WARNING else ""
        try:
            self._console.print(Text(record.getMessage(), style), soft_wrap=True)
        except OSError:  # a closed terminal must not end a run
            self.handleError(record)


class Progress:
    def __init__(self, log_level: str, console: Console | None = None) -> None:
        self.phase = "reading the tasks, the model and any checkpoint"
        self.total_steps = 0
        self.load: Callable[[], dict[str, int]] = dict
        self.exported: Path | None = None
        self._began = time.monotonic()
        self.step = 0
        self._reward: float | None = None
        self._step_times: list[float] = []
        self._evaluations: list[tuple[int, float]] = []
        self._console = console or Console()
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
        """Our lines go to `train.log`. `driver.log` gets those and the libraries'."""
        for target, name in ((self._ours, "train.log"), (logging.getLogger(), "driver.log")):
            handler = logging.FileHandler(logs / name, encoding="utf-8")
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            self._attach(target, handler)
            for record in self._early.buffer:
                handler.handle(record)
        self._ours.removeHandler(self._early)

    def _attach(self, target: logging.Logger, handler: logging.Handler) -> None:
        target.addHandler(handler)
        self._handlers.append((target, handler))

    def record_step(self, step: int, metrics: dict[str, float]) -> None:
        self.step, self._reward = max(step, self.step), metrics.get("reward/avg_raw_reward", self._reward)
        if "timing/step" in metrics:
            self._step_times.append(metrics["timing/step"])
        if "eval/avg_reward" in metrics:
            self._evaluations.append((step, metrics["eval/avg_reward"]))
        parts = [form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics]
        parts += [form.format(metrics[key]) for key, form in _SHOWN_UNLESS_ZERO.items() if metrics.get(key)]
        if metrics.get("eval/version_max", step) > step:
            parts.append(f"under weight versions {metrics['eval/version_min']} to {metrics['eval/version_max']}")
        logger.info("Step %d/%d: %s", step, self.total_steps, ", ".join(parts))
        if metrics.get("policy/updated") == 0:
            logger.warning("Step %d made no update: %s", step, why_no_update(metrics))

    def status(self) -> Text:
        parts = []
        if self.total_steps:
            parts.append(f"step {self.step}/{self.total_steps}")
            if self._reward is not None:
                parts.append(f"reward {self._reward:.2f}")
        parts += [f"{name} {count}" for name, count in self.load().items()]
        if self._step_times:
            parts.append(f"{_clock(fmean(self._step_times[-10:]) * (self.total_steps - self.step))} left")
        return Text(" | ".join([_clock(time.monotonic() - self._began), *parts, self.phase]), "bold cyan")

    def conclude(self, status: str, reason: str, run_dir: Path) -> None:
        self._live.stop()
        self._ours.setLevel(logging.INFO)  # the result is shown at any log level
        level = logging.ERROR if status == "failed" else logging.INFO
        logger.log(level, "Run %s after %s: %s", status, _clock(time.monotonic() - self._began), reason)
        if self._evaluations:
            ends = dict([self._evaluations[0], self._evaluations[-1]])
            scores = (
                f"{score:.3f} " + (f"after step {step}" if step else "before training") for step, score in ends.items()
            )
            logger.info("Validation reward: %s", ", ".join(scores))
        if self.exported:
            logger.info("Model: %s", self.exported)
        logger.info("Metrics, trials and logs: %s", run_dir)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

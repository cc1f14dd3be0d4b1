"""The tasks of one split with their verdicts: which of them a run uses, and what the user is told of the others."""

import os
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from environments.terminal_bench.verdicts import Cause, Verdict
from skyrl_core.config.validation import HARBOR
from skyrl_core.trajectory import Task

FORMAT_VERSION = 1
MAX_NAMED = 20
_MAX_DETAIL = 400
_HEADINGS = {
    Cause.LOAD: "The task cannot be loaded",
    Cause.HOST_VARIABLE: "The task asks for a variable of the host",
    Cause.SANDBOX: "The sandbox cannot run the task",
    Cause.BUILD: "The image cannot be built",
    Cause.NETWORK: "The task needs a network that it lacks",
    Cause.VERIFIER: "The verifier cannot run",
    Cause.SOLUTION: "The solution fails",
    Cause.IDLE: "Doing nothing does not score 0",
    Cause.CHEATS: "Cheating pays",
}
_RETRY = (
    "A task is tried again when its files or the settings change, "
    "or by `skyrl-core prepare --retry` with the same overrides."
)


@dataclass(frozen=True)
class JudgedTask:
    """A task with its verdict, and the log of the trials that gave it."""

    task: Task
    verdict: Verdict | None
    """None if the task was not tried."""
    log: Path | None

    @property
    def cause(self) -> Cause | None:
        """The reason why the task is unsound, or None if it is sound or untried."""
        return self.verdict.cause if self.verdict else None


@dataclass(frozen=True)
class TaskSet:
    """One split's judged tasks, and the policy that says what becomes of the unsound ones."""

    key: str
    """The setting that names these tasks."""
    tasks: list[JudgedTask]
    policy: str
    """The value of `unsound_tasks`."""
    report_path: Path

    @property
    def usable(self) -> list[Task]:
        """The tasks that a run may use."""
        return [judged.task for judged in self.tasks if self._is_used(judged)]

    @property
    def has_verdicts(self) -> bool:
        """Whether any task has been judged."""
        return any(judged.verdict for judged in self.tasks)

    @property
    def is_refused(self) -> bool:
        """Whether the run must not start: a task is unsound under the policy `stop`, or no task is left."""
        if self.policy == "stop":
            return any(judged.cause for judged in self.tasks)
        return bool(self.tasks) and not self.usable

    def _is_used(self, judged: JudgedTask) -> bool:
        return judged.cause is None or (self.policy == "keep" and judged.cause.can_run)

    def summary(self) -> str:
        """Counts the tasks by their verdict, and then by their notes."""
        counts = Counter(map(_status, self.tasks))
        parts = ", ".join(f"{counts[status]} {status}" for status in ("sound", "unsound", "untried") if counts[status])
        notes = Counter(note for judged in self.tasks if judged.verdict for note in judged.verdict.notes)
        lines = [f"{self.key}: {len(self.tasks)} task(s): {parts}"]
        return "\n".join(lines + [f"  Note on {count} task(s): {note}" for note, count in notes.items()])

    def faults(self) -> str | None:
        """Names the unsound tasks by cause, and says what becomes of them. None if there are none."""
        unsound = [judged for judged in self.tasks if judged.cause]
        if not unsound:
            return None
        lines = [f"{self.key} has {len(unsound)} unsound task(s) among {len(self.tasks)}."]
        for cause, heading in _HEADINGS.items():
            group = [(judged.task.id, judged.verdict) for judged in unsound if judged.verdict and judged.cause is cause]
            if not group:
                continue
            fate = {"stop": "", "keep": ", kept" if cause.can_run else ", left out", "skip": ", left out"}[self.policy]
            lines.append(f"{heading} ({len(group)}{fate}):")
            lines += [f"  {name}: {_shortened(verdict.detail)}" for name, verdict in group[:MAX_NAMED]]
            if len(group) > MAX_NAMED:
                lines.append(f"  and {len(group) - MAX_NAMED} more")
        lines.append(f"All of them, with their logs, are listed in {self.report_path}")
        if self.policy == "stop":
            lines.append(f"Mend them, or set {HARBOR}.unsound_tasks=skip to leave them out.")
        elif self.is_refused:
            lines.append("That leaves no task.")
        return "\n".join([*lines, _RETRY])

    def write_report(self) -> None:
        """Writes a line for each task, the unsound ones first. Several runs may do so at once."""
        rows = [self._row(judged) for judged in sorted(self.tasks, key=lambda judged: judged.cause is None)]
        content = msgspec.json.Encoder().encode_lines(rows)
        if self.report_path.is_file() and self.report_path.read_bytes() == content:
            return
        self.report_path.parent.mkdir(parents=True, exist_ok=True)
        # Not `files.replacing`, whose partial file has one name for all writers.
        partial = self.report_path.with_name(f".{uuid.uuid4().hex}.partial")
        partial.write_bytes(content)
        os.replace(partial, self.report_path)

    def _row(self, judged: JudgedTask) -> dict[str, object]:
        return {
            "task": judged.task.id,
            "verdict": _status(judged),
            **msgspec.structs.asdict(judged.verdict or Verdict()),
            "used": self._is_used(judged),
            "folder": judged.task.source,
            "log": str(judged.log) if judged.log else None,
            "format_version": FORMAT_VERSION,
        }


def _status(judged: JudgedTask) -> str:
    if judged.verdict is None:
        return "untried"
    return "unsound" if judged.cause else "sound"


def _shortened(detail: str) -> str:
    """Cuts the middle out of a long line, since its end may hold the remedy."""
    half = _MAX_DETAIL // 2
    return detail if len(detail) <= _MAX_DETAIL else f"{detail[:half]} ... {detail[-half:]}"

"""A run's folder, as the job that writes it sees it. docs/configuration.md describes the files' formats."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.files import write_atomically
from skyrl_core.formats import read_versioned_json
from skyrl_core.redaction import without_secret_settings
from skyrl_core.storage import run_files
from skyrl_core.storage.checkpoints import Checkpoint, CheckpointStore, set_aside_steps_after
from skyrl_core.storage.line_logs import EvalGroupsLog, GroupsLog, MetricRow, MetricsLog
from skyrl_core.storage.locks import FolderLocks
from skyrl_core.storage.ownership import Ownership
from skyrl_core.storage.reader import RunReader
from skyrl_core.storage.run_files import CONFIG_FILE, FORMAT_VERSION, GROUPS_FILE, METRICS_FILE, SUMMARY_FILE
from skyrl_core.storage.spool import SpoolCleaner
from skyrl_core.trajectory import GroupSummary, Task

Status = Literal["completed", "interrupted", "failed"]

logger = logging.getLogger(__name__)

_UNFINISHED_EXPORT = ".unfinished-"
_CHECKPOINT_MARKER = ".has_checkpoints"
_BEFORE_ANY_STEP = -1


def resumes_own_checkpoint(config: Config) -> bool:
    """Says whether a start with this config would go on from a checkpoint of its run. It takes no lock."""
    trainer = config.trainer
    if trainer.resume_mode != "latest" or not trainer.run_name:
        return False
    return (user_path(config.experiments_dir) / trainer.run_name / _CHECKPOINT_MARKER).exists()


class RunFolder:
    """The writer of a run's folder. It holds locks on the folder, so that there is one writer at a time.

    Once another job has taken the locks over, a step or a checkpoint raises `RunError`, and the calls that a job makes
    as it ends do nothing.
    """

    def __init__(
        self,
        config: Config,
        *,
        resumes: bool = False,
        name: str | None = None,
        uses_ckpt_path: bool = True,
        uses_export_path: bool = True,
    ) -> None:
        """Checks that the folder is free, or takes hold of the run in it. It makes no new folder: `create` does.

        `name` takes the place of `trainer.run_name`. A job that does not use `trainer.ckpt_path` or
        `trainer.export_path` lays no claim to that folder, and the key is recorded as null.
        """
        trainer = config.trainer
        ckpt_path = trainer.ckpt_path if uses_ckpt_path else None
        export_path = trainer.export_path if uses_export_path else None
        name = name or trainer.run_name or time.strftime("run-%Y%m%d-%H%M%S")
        self.path = (user_path(config.experiments_dir) / name).resolve()
        self.logs = self.path / "logs"
        self.spool = self.path / "spool"
        self.checkpoints = CheckpointStore(run_files.checkpoints_root(self.path, ckpt_path))
        self._exports = run_files.exports_root(self.path, export_path)
        self._exports_in_background = config.exports_in_background
        self.best_export_folder = self._exports / run_files.BEST_EXPORT
        self.config: dict[str, Any] = without_secret_settings(config.model_dump())
        self.config["trainer"]["run_name"] = self.path.name
        if not uses_ckpt_path:
            self.config["trainer"]["ckpt_path"] = None
        if not uses_export_path:
            self.config["trainer"]["export_path"] = None

        self._locks = FolderLocks()
        self._metrics = MetricsLog(self.path / METRICS_FILE)
        self._groups = GroupsLog(self.path / GROUPS_FILE)
        self._eval_groups = EvalGroupsLog(self.path / run_files.EVAL_GROUPS_FILE)
        self._spool_cleaner = SpoolCleaner(self.spool)

        # What the earlier starts of this run have left.
        self.earlier_starts = 0
        self.earlier_config: dict[str, Any] | None = None
        self.earlier_status: Status | None = None
        if (self.path / CONFIG_FILE).exists():
            if not resumes:
                raise UserError(
                    f"{self.path} already holds a run. Choose another trainer.run_name, or remove that folder."
                )
            self._open_earlier_run()
        elif run_files.has_exports(self._exports):
            raise UserError(f"{self._exports} already holds exports. Choose another trainer.export_path.")

        self._ownership = Ownership(
            self.path,
            checkpoints=self.checkpoints.root,
            exports=self._exports,
            claims_exports=bool(export_path),
        )
        self._ownership.refuse_to_share_with_original(self.earlier_config or {})
        self._ownership.refuse_other_exports()
        if self.checkpoints.steps():
            if not self._ownership.checkpoints_marker.exists():
                raise UserError(
                    f"{self.checkpoints.root} holds another run's checkpoints. To go on with that run, set its "
                    "trainer.run_name. To fork it, use resume_mode=from_path and another trainer.ckpt_path."
                )
            self._lock(self.checkpoints.root)

    def create(self, checkpoint: Checkpoint | None = None) -> None:
        """Makes the folder, or cuts the one that is there back to the checkpoint."""
        try:
            for folder in (self.logs, self.spool, self._exports, self.checkpoints.root):
                folder.mkdir(parents=True, exist_ok=True)
            self._claim_folders()
            self._metrics.path.touch()
            self._groups.path.touch()
            if self.earlier_config is not None:
                self._cut_back(checkpoint)
            self.checkpoints.go_back_to(checkpoint.state.step if checkpoint else _BEFORE_ANY_STEP)
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            write_atomically(self.path / CONFIG_FILE, f"# format_version: {FORMAT_VERSION}\n{text}".encode())
        except OSError as error:
            raise UserError(f"The run folder cannot be created: {error}") from None

    def reopen(self) -> None:
        """Reads the folder again as a resume would, for a job that goes back to a checkpoint and keeps its locks."""
        self._locks.check()
        self.earlier_status = None
        self._open_earlier_run()

    @property
    def markers(self) -> list[Path]:
        """Files that only this run has, in each folder that all ranks write to. Every node must see them."""
        markers = [self._ownership.run_marker, self._ownership.checkpoints_marker]
        if self._ownership.claims_exports and self._exports_in_background:
            markers.append(self._ownership.exports_marker)
        return markers

    @property
    def is_taken_over(self) -> bool:
        """Whether another job has taken the lock, so that this one must leave the files alone as it ends."""
        return self._locks.are_taken_over()

    @property
    def rows(self) -> dict[int, MetricRow]:
        """The lines of `metrics.jsonl`, by step."""
        return self._metrics.rows

    @property
    def logged_groups(self) -> int:
        """The number of lines in `groups.jsonl`."""
        return self._groups.count

    @property
    def had_checkpoint(self) -> bool:
        """Whether the run has ever saved a checkpoint, even if that is gone now."""
        return (self.path / _CHECKPOINT_MARKER).exists()

    def export_folder(self, step: int) -> Path:
        """Returns where the policy of `step` is exported to."""
        return run_files.export_folder(self._exports, step)

    def begin_export(self, step: int) -> Path:
        """Makes a hidden folder for the files of an export. A resume deletes it, if it is still there."""
        folder = self._exports / f"{_UNFINISHED_EXPORT}{step}-{secrets.token_hex(4)}"
        folder.mkdir()
        return folder

    def count_lines(self, name: str) -> int:
        """Returns how many whole lines the file `name` has on disk. A missing file has none."""
        if not (self.path / name).exists():
            return 0
        with (self.path / name).open("rb") as file:
            return sum(line.endswith(b"\n") for line in file)

    def record_step(self, step: int, metrics: dict[str, float]) -> None:
        """Writes a step's line of `metrics.jsonl`. A later call for the same step adds to that line."""
        self._locks.check()
        self._metrics.record(step, metrics)

    def record_group(
        self, epoch: int, task: Task, group: GroupSummary | None, step: int | None, reason: str | None
    ) -> None:
        """Writes a group's fate to `groups.jsonl`: trained at `step`, or dropped for a `reason`."""
        if not self.is_taken_over:
            self._groups.record(epoch=epoch, task=task, group=group, step=step, reason=reason)

    def record_evaluation(self, step: int, tasks: Sequence[Task], groups: Sequence[GroupSummary]) -> None:
        """Writes the group of each task that was evaluated at `step` to `eval_groups.jsonl`."""
        self._locks.check()
        self._eval_groups.record(step, tasks, groups)

    def record_checkpoint(self) -> None:
        """Notes that a checkpoint was saved, so that a resume which finds none does not start over in silence."""
        (self.path / _CHECKPOINT_MARKER).touch()

    def record_end(self, status: Status, step: int, reason: str) -> None:
        """Writes `summary.json`."""
        if not self.is_taken_over:
            self.write_json(SUMMARY_FILE, {"status": status, "step": step, "reason": reason})

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Writes the JSON file `name` atomically, with the format's version."""
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
        write_atomically(self.path / name, f"{text}\n".encode())

    def flush(self) -> None:
        """Flushes both logs to the disk, which a checkpoint must not reach before the lines that it counts."""
        self._locks.check()
        self._metrics.sync()
        self._groups.sync()

    def discard_spooled(self, path: Path) -> None:
        """Deletes a group's file from the spool, at once or when `holding_spool` ends."""
        if not self.is_taken_over:
            self._spool_cleaner.discard(path)

    def holding_spool(self) -> AbstractContextManager[None]:
        """Keeps discarded files until the block ends, so that a checkpoint can read them while training goes on."""
        return self._spool_cleaner.holding()

    def empty_spool(self) -> None:
        """Deletes everything in the spool."""
        if not self.is_taken_over:
            self._spool_cleaner.empty()

    def _lock(self, folder: Path) -> None:
        self._locks.take(folder)

    def _open_earlier_run(self) -> None:
        self._lock(self.path)
        earlier = RunReader(self.path)
        self.earlier_starts = 1 + earlier.count_resumes()
        self.earlier_config = earlier.config
        summary = self.path / SUMMARY_FILE
        if summary.exists():
            # The reader takes a damaged summary for none. Here, a completed run would then pass for an unfinished one.
            content = read_versioned_json(summary, FORMAT_VERSION)
            try:
                self.earlier_status = json.loads(content)["status"]
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"{summary} is damaged: {error}") from None

    def _claim_folders(self) -> None:
        """Locks and marks the run's folders. Another job may have got there since `__init__` looked."""
        self._lock(self.path)
        self._lock(self.checkpoints.root)
        if self.earlier_config is None and (self.path / CONFIG_FILE).exists():
            raise UserError(f"Another job has just run in {self.path}")
        if self._ownership.claims_exports:
            self._lock(self._exports)
            self._ownership.refuse_other_exports()
        self._ownership.claim()

    def _cut_back(self, checkpoint: Checkpoint | None) -> None:
        """Undoes what came after the checkpoint, or everything if that is another run's. Cut lines stay in `logs/`."""
        kept_as = partial(run_files.earlier_start_file, self.path, self.earlier_starts)
        shutil.copyfile(self.path / CONFIG_FILE, kept_as(CONFIG_FILE))
        if self.earlier_status:
            (self.path / SUMMARY_FILE).rename(kept_as(SUMMARY_FILE))
        self.empty_spool()

        last_step = _BEFORE_ANY_STEP
        logged_groups = 0
        if checkpoint and self.checkpoints.holds(checkpoint):
            last_step = checkpoint.state.step
            logged_groups = checkpoint.state.logged_groups
        self._groups.cut_back(logged_groups, rest_file=kept_as(f"cut-{GROUPS_FILE}"))
        self._metrics.cut_back(last_step, rest_file=kept_as(f"cut-{METRICS_FILE}"))
        self._eval_groups.cut_back(last_step, rest_file=kept_as(f"cut-{run_files.EVAL_GROUPS_FILE}"))
        set_aside_steps_after(self._exports, last_step)
        for leftover in self._exports.glob(f"{_UNFINISHED_EXPORT}*"):
            shutil.rmtree(leftover, ignore_errors=True)
            step = int(leftover.name.split("-")[1])
            if step < last_step and not self.export_folder(step).exists():
                logger.warning("The export of step %d is lost: the job was killed while it was being written", step)

"""The files of a run. docs/run-folder.md describes their formats."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any, Literal

import yaml

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.trajectory import GroupSummary

FORMAT_VERSION = 1
Status = Literal["completed", "interrupted", "failed"]

_SECRET_ENDINGS = ("key", "token", "secret", "password", "authorization")


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Checks that the folder is free, and writes nothing."""
        self._config = config
        name = config.trainer.run_name or time.strftime("run-%Y%m%d-%H%M%S")
        self.path = (user_path(config.experiments_dir) / name).resolve()
        self.logs, self.spool = self.path / "logs", self.path / "spool"
        self._exports = user_path(config.trainer.export_path or self.path / "exports")
        self._last_row: dict[str, float | None] = {}
        self._last_row_offset = 0
        if (self.path / "config.yaml").exists():
            raise UserError(f"{self.path} already holds a run. Choose another trainer.run_name, or remove that folder.")
        if any(self._exports.glob("global_step_*")):
            raise UserError(f"{self._exports} already holds exports. Choose another trainer.export_path.")

    def create(self) -> None:
        resolved = self._config.model_dump()
        resolved["trainer"]["run_name"] = self.path.name
        try:
            for folder in (self.logs, self.spool, self._exports):
                folder.mkdir(parents=True, exist_ok=True)
            with (self.path / "config.yaml").open("x", encoding="utf-8") as file:  # of two jobs, only one gets it
                file.write(f"# format_version: {FORMAT_VERSION}\n")
                yaml.safe_dump(_without_secrets(resolved), file, sort_keys=False, allow_unicode=True)
        except OSError as error:
            raise UserError(f"The run folder cannot be created: {error}") from None
        for name in ("metrics.jsonl", "groups.jsonl"):
            (self.path / name).touch()

    def export_folder(self, step: int) -> Path:
        return self._exports / f"global_step_{step}" / "policy"

    def record_step(self, step: int, metrics: dict[str, float]) -> None:
        """A second call for the same step adds to its line."""
        path = self.path / "metrics.jsonl"
        if self._last_row.get("step") == step:
            os.truncate(path, self._last_row_offset)
        else:
            self._last_row, self._last_row_offset = {"step": step}, path.stat().st_size
        # JSON has no NaN or infinity.
        self._last_row |= {key: value if math.isfinite(value) else None for key, value in sorted(metrics.items())}
        self._append(path.name, self._last_row)

    def record_group(
        self, epoch: int, task: str, group: GroupSummary | None, step: int | None, reason: str | None
    ) -> None:
        episodes = group.episodes if group else []
        record = {
            "epoch": epoch,
            "task": task,
            "fate": "dropped" if reason else "trained",
            "reason": reason,
            "step": step,
            "rewards": [episode.reward for episode in episodes],
            "treatments": [episode.treatment for episode in episodes],
            "errors": [episode.error for episode in episodes],
        }
        self._append("groups.jsonl", record)

    def record_end(self, status: Status, step: int, reason: str) -> None:
        self.write_json("summary.json", {"status": status, "step": step, "reason": reason})

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")
        partial.replace(self.path / name)

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record | {"format_version": FORMAT_VERSION}) + "\n")


def _without_secrets(value: Any, key: str = "") -> Any:
    """The schema has no secrets of its own, but `extra_body` may hold anything."""
    if isinstance(value, dict):
        return {name: _without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    return "<removed>" if isinstance(value, str) and key.lower().endswith(_SECRET_ENDINGS) else value

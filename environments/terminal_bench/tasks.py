"""Finds Harbor tasks on disk, and refuses those that could not run."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from environments.sandbox.dockerfile import unsupported_reason
from environments.sandbox.layout import BASE_ENV
from environments.sandbox.probe import sandbox_problem
from skyrl_core.config.schema import Harbor, user_path
from skyrl_core.errors import UserError
from skyrl_core.trajectory import Task

HARBOR_TYPE_ALIASES = {"apptainer": "singularity"}
_MOST_NAMED = 5


def find_tasks(paths: Sequence[str], key: str) -> list[Task]:
    """Each path is a task or a folder of tasks. Ids are paths below their common parent, so none collide."""
    folders = list(dict.fromkeys(folder for path in paths for folder in _task_folders(path, key)))
    if not folders:
        return []
    _refuse([(folder, _load_problem(folder)) for folder in folders], f"{key} has tasks that Harbor cannot load")
    common = os.path.commonpath([folder.parent for folder in folders])
    return [Task(str(folder.relative_to(common)), str(folder)) for folder in folders]


def check_sandbox(harbor: Harbor, tasks: Sequence[Task]) -> None:
    environment_type = harbor.environment_type
    if environment_type == "bubblewrap":
        if problem := sandbox_problem():
            raise UserError(problem)
        if harbor.name == "terminus-2":
            _check_terminus_programs(harbor)
        reasons = [(Path(task.source), unsupported_reason(Path(task.source, "environment"))) for task in tasks]
        _refuse(reasons, "The bubblewrap sandbox cannot run these tasks")
        return
    from harbor.environments.factory import EnvironmentFactory
    from harbor.models.environment_type import EnvironmentType

    key = f"terminal_bench_config.harbor.environment_type={environment_type}"
    try:
        kind = EnvironmentType(HARBOR_TYPE_ALIASES.get(environment_type, environment_type))
    except ValueError:
        known = ", ".join(["bubblewrap", *HARBOR_TYPE_ALIASES, *(kind.value for kind in EnvironmentType)])
        raise UserError(f"{key} is unknown; use one of {known}") from None
    try:
        EnvironmentFactory.run_preflight(kind)
    except (Exception, SystemExit) as error:  # Harbor's checks exit
        raise UserError(f"{key} cannot be used: {error}") from None


def _check_terminus_programs(harbor: Harbor) -> None:
    """terminus-2 would try to install them, which cannot work without a network."""
    if not shutil.which("tmux", path=BASE_ENV["PATH"]):
        raise UserError("terminus-2 needs tmux in /usr/bin, where the bubblewrap sandbox can see it")
    if harbor.record_terminal_session and not shutil.which("asciinema", path=BASE_ENV["PATH"]):
        raise UserError(
            "To record, terminus-2 needs asciinema in /usr/bin. Install it, or set "
            "terminal_bench_config.harbor.record_terminal_session=false"
        )


def _task_folders(name: str, key: str) -> list[Path]:
    path = user_path(name)
    if not path.is_dir():
        raise UserError(f"{key}: {path} {'is not a folder' if path.exists() else 'does not exist'}")
    if _is_task(path):
        return [path]
    folders = sorted(child for child in path.iterdir() if not child.name.startswith(".") and _is_task(child))
    if not folders:
        raise UserError(f"{key}: {path} holds no Harbor task (a folder with instruction.md and task.toml)")
    return folders


def _is_task(folder: Path) -> bool:
    # Either file will do, so that a task which lacks the other is reported and not skipped.
    return (folder / "instruction.md").exists() or (folder / "task.toml").exists()


def _load_problem(folder: Path) -> str | None:
    from harbor.models.task.task import Task as HarborTask

    try:
        task = HarborTask(folder)
    except (OSError, ValueError) as error:
        return " ".join(str(error).split())
    return "tasks with several steps are not supported" if task.has_steps else None


def _refuse(reasons: list[tuple[Path, str | None]], heading: str) -> None:
    lines = [f"  {folder}: {reason}" for folder, reason in reasons if reason]
    if lines:
        more = [f"  and {len(lines) - _MOST_NAMED} more"] if len(lines) > _MOST_NAMED else []
        raise UserError("\n".join([f"{heading}:", *lines[:_MOST_NAMED], *more]))

"""Removing a dead worker's sandboxes, with Harbor's own classes over a stand-in `docker` and Daytona client."""

import os
from types import SimpleNamespace

import pytest
from harbor.environments.daytona.environment import DaytonaClientManager
from harbor.trial.trial import Trial

from environments.terminal_bench.environment import TerminalBench
from environments.terminal_bench.sandbox_names import name_sandbox
from environments.terminal_bench.trial_config import trial_config
from skyrl_core.config.load import load_config
from skyrl_core.trajectory import Task
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow


@pytest.fixture
def discard(tmp_path):
    async def run(kind):
        """Returns the sandbox that the lost trial had, and that of the same trial in another run."""
        config = load_config([f"terminal_bench_config.harbor.environment_type={kind}"])
        task, sandboxes = Task("task", str(write_task(tmp_path / "task"))), []
        for run_dir in (tmp_path / "ours", tmp_path / "theirs"):
            trial = await Trial.create(trial_config(config, task, "train0-0-task", run_dir, "http://127.0.0.1/v1"))
            sandboxes.append(name_sandbox(trial, run_dir))
        await TerminalBench(config, tmp_path / "ours").discard(task, "train0-0-task")
        return sandboxes

    return run


async def test_docker_takes_down_this_runs_project(discard, tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    ours, theirs = await discard("docker")
    (down,) = [line.split() for line in (tmp_path / "calls").read_text().splitlines() if " down" in line]
    assert ours.session_id in down and ours.session_id != theirs.session_id


async def test_daytona_deletes_by_this_runs_label(discard, monkeypatch):
    deleted = []

    async def sandboxes(query):
        async def delete():
            deleted.append(query.labels)

        yield SimpleNamespace(delete=delete)

    async def get_client(_):
        return SimpleNamespace(list=sandboxes)

    monkeypatch.setattr(DaytonaClientManager, "get_client", get_client)
    ours, theirs = await discard("daytona")
    (labels,) = deleted
    assert labels.items() <= ours._sandbox_labels().items() and not labels.items() <= theirs._sandbox_labels().items()

"""Names a trial's sandbox so that no other run has that name, and finds it again after its worker has died."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

from harbor.trial.trial import Trial

from environments.terminal_bench.trial_config import trial_config
from skyrl_core.config.schema import Config
from skyrl_core.trajectory import Task

_NO_GATEWAY = "http://127.0.0.1/v1"


def name_sandbox(trial: Trial, run_dir: Path) -> Any:
    """Trial names repeat from run to run, and Docker would take two sandboxes of one name for the same."""
    sandbox = trial.agent_environment
    sandbox.session_id = f"{hashlib.sha256(bytes(run_dir)).hexdigest()[:8]}-{sandbox.session_id}"
    return sandbox


async def discard_sandbox(config: Config, run_dir: Path, task: Task, name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        trial = await Trial.create(trial_config(config, task, name, Path(scratch), _NO_GATEWAY))
        try:
            sandbox = name_sandbox(trial, run_dir)
            if config.terminal_bench_config.harbor.sandbox == "daytona":
                await _delete_from_daytona(sandbox.session_id)
            else:
                await sandbox.stop(delete=True)
        finally:
            trial._close_logger_handler()


async def _delete_from_daytona(session_id: str) -> None:
    """Harbor's `stop` knows only a sandbox that the same object started."""
    from daytona import ListSandboxesQuery
    from harbor.environments.daytona.environment import DaytonaClientManager

    client = await (await DaytonaClientManager.get_instance()).get_client()
    async for sandbox in client.list(ListSandboxesQuery(labels={"harbor.session_id": session_id})):
        await sandbox.delete()

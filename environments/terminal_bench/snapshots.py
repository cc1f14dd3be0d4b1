"""Builds Daytona's snapshots before a job is queued. Otherwise its GPUs would wait for them, or for a broken one."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from environments.terminal_bench.tasks import refuse
from skyrl_core.config.schema import Config
from skyrl_core.config.support import HARBOR
from skyrl_core.errors import UserError
from skyrl_core.trajectory import Task

MOST_SNAPSHOTS = 60
_AT_ONCE = 4
_BUILD_SEC = 3600


def build_snapshots(config: Config, tasks: Sequence[Task]) -> int:
    """Returns how many the tasks use. Those that exist are left as they are."""
    harbor = config.terminal_bench_config.harbor
    wanted = harbor.environment_kwargs.get("auto_snapshot", harbor.auto_snapshot)
    if config.environment_class != Config().environment_class or harbor.sandbox != "daytona" or not wanted:
        return 0
    from harbor.environments.base import environment_content_hash
    from harbor.models.task.task import Task as HarborTask

    distinct: dict[str, Task] = {}
    for task in tasks:
        loaded = HarborTask(Path(task.source))
        image = loaded.config.environment.docker_image
        distinct.setdefault(environment_content_hash(loaded.paths.environment_dir, docker_image=image), task)
    if len(distinct) > MOST_SNAPSHOTS:
        raise UserError(
            f"The tasks have {len(distinct)} different environments, and a launch builds at most {MOST_SNAPSHOTS} "
            f"snapshots, since Daytona limits an organisation's. Set {HARBOR}.auto_snapshot=false."
        )
    with tempfile.TemporaryDirectory() as folder:
        reasons = asyncio.run(_build_all(config, list(distinct.values()), Path(folder)))
    refuse(list(zip((task.id for task in distinct.values()), reasons, strict=True)), "Daytona built no snapshot for")
    return len(distinct)


async def _build_all(config: Config, tasks: list[Task], folder: Path) -> list[str | None]:
    from daytona import AsyncDaytona
    from harbor.trial.trial import Trial

    from environments.terminal_bench.trial_config import trial_config

    async def build(index: int, task: Task) -> str | None:
        try:
            async with slots, asyncio.timeout(_BUILD_SEC):
                trial = await Trial.create(trial_config(config, task, str(index), folder, "http://127.0.0.1/v1"))
                sandbox: Any = trial.agent_environment
                if not sandbox._compose_mode:  # those start from a common image
                    # The very call that a trial makes, so that it finds the snapshot under the same name.
                    await sandbox._resolve_start_sandbox_params(client, sandbox._sandbox_resources(), force_build=False)
        except Exception as error:  # Harbor's, Daytona's and its HTTP library's
            return " ".join(str(error).split()) or type(error).__name__
        return None

    slots = asyncio.Semaphore(_AT_ONCE)
    async with AsyncDaytona() as client:
        return await asyncio.gather(*(build(index, task) for index, task in enumerate(tasks)))

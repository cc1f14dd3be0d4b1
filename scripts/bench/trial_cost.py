"""CPU seconds for a whole one-command Harbor trial. Run: .venv/bin/python scripts/bench/trial_cost.py"""

import asyncio
import os
import tempfile
from pathlib import Path

from skyrl_core.process import stop_phoning_home

stop_phoning_home()

from harbor.agents.nop import NopAgent
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from environments.sandbox.shell import PersistentShell

TRIALS, CONCURRENCY = 200, 16
TASK = {
    "instruction.md": "Copy the question to the answer.",
    "task.toml": '[environment]\nnetwork_mode = "no-network"',
    "environment/Dockerfile": "FROM debian:bookworm-slim\nWORKDIR /app\nCOPY files/ /app/",
    "environment/files/question": "42",
    "tests/test.sh": '#!/bin/bash\n[ "$(cat answer)" = 42 ] && echo 1 > /logs/verifier/reward.txt',
}


class OneCommand(NopAgent):
    async def run(self, instruction, environment, context):
        await PersistentShell(environment).run("cp question answer", 20)


async def main(root):
    for name, text in TASK.items():
        (root / "task" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "task" / name).write_text(text)
    slots = asyncio.Semaphore(CONCURRENCY)

    async def trial():
        config = TrialConfig(
            task=TaskConfig(path=root / "task"),
            trials_dir=root / "trials",
            agent=AgentConfig(import_path="__main__:OneCommand"),
            environment=EnvironmentConfig(import_path="environments.sandbox.environment:BubblewrapEnvironment"),
        )
        async with slots:
            result = await (await Trial.create(config)).run()
        assert result.exception_info is None, result.exception_info

    await trial()  # pays for the lazy imports
    before = os.times()
    await asyncio.gather(*(trial() for _ in range(TRIALS)))
    user, system, child_user, child_system, wall = ((b - a) / TRIALS for a, b in zip(before, os.times(), strict=True))
    print(f"a trial: {user + system:.3f} CPU s in Python, {child_user + child_system:.3f} inside, {wall:.3f} s of wall")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory)))

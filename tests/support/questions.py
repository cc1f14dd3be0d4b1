"""The environments of the jobs that run in a test's process.

Each start digests every module that its environment imports, so this one imports no other support.
"""

import asyncio
from types import SimpleNamespace

import httpx

from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.rollout.phases import enter_phase
from skyrl_core.trajectory import Task

CURRENT = SimpleNamespace(run=None)


class Questions:
    def __init__(self, config, run_dir):
        self._client = httpx.AsyncClient(timeout=None, verify=False)

    async def run(self, task, name, api_base):
        await CURRENT.run.reached("start", name)
        chat = {"messages": [{"role": "user", "content": task.id}]}
        (await self._client.post(f"{api_base}/chat/completions", json=chat)).raise_for_status()
        enter_phase("verifying")
        error = await CURRENT.run.reached("verify", name)
        sample = int(name.split("-")[-2 - ("retry" in name)])
        return Outcome(sample % 2, Failure((error,), "") if error else None)

    async def discard(self, task, name):
        CURRENT.run.discarded.append(name)

    load_tasks = run


class Numbers(Questions):
    """Every second sample of a task has a reward of 1."""

    @staticmethod
    def load_tasks(config, split):
        return [Task(f"{split}{n}", f"{split}{n}") for n in range(getattr(config.data.generated_tasks, split))]

    async def run(self, task, name, api_base):
        """The rest of the name has the task's id, whose hyphens would hide the sample's number."""
        group, sample, _ = name.split("-", 2)
        return await super().run(task, f"{group}-{sample}-task", api_base)


class OneQuestion(Numbers):
    """For a job whose workers have processes of their own, where no test's hooks are."""

    def __init__(self, config, run_dir):
        super().__init__(config, run_dir)
        CURRENT.run = SimpleNamespace(reached=lambda *_: asyncio.sleep(0), discarded=[])

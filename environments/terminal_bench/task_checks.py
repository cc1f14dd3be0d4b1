"""Finds tasks whose rewards would mean nothing, by playing a few with their own solution and with no agent."""

import asyncio
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harbor.agents.factory import AgentFactory

from environments.terminal_bench.bash_agent import opening_messages
from environments.terminal_bench.trial_config import agent_config
from environments.terminal_bench.trials import TrialRunner
from skyrl_core.config.schema import Config
from skyrl_core.errors import Finding
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.trajectory import Task

_AT_ONCE = 8
_NO_GATEWAY = "http://127.0.0.1/v1"


def first_prompts(config: Config, tasks: Sequence[Task]) -> list[list[dict[str, str]]]:
    """Without the terminal's first screen. Of other agents than ours, only the instruction is known."""
    name, instructions = config.terminal_bench_config.harbor.name, map(_instruction, tasks)
    if name == "bash-block":
        return [opening_messages(instruction) for instruction in instructions]
    form = "{instruction}"
    if name == "terminus-2":
        with tempfile.TemporaryDirectory() as folder:
            agent = AgentFactory.create_agent_from_config(agent_config(config, _NO_GATEWAY, None), Path(folder))
            form = agent._prompt_template
    return [[{"role": "user", "content": form.format(instruction=text, terminal_state="")}] for text in instructions]


def _files(task: Task, name: str) -> list[Path]:
    """The task's own, or its steps'."""
    return [*Path(task.source).glob(name), *Path(task.source).glob(f"steps/*/{name}")]


def _instruction(task: Task) -> str:
    return max((path.read_text("utf-8-sig") for path in _files(task, "instruction.md")), key=len, default="")


def check_verifiers(config: Config, tasks: Sequence[Task]) -> list[Finding]:
    sample = random.Random(config.trainer.seed).sample(tasks, min(config.check.sample, len(tasks)))
    solvable = [task for task in sample if _files(task, "solution/solve.*")]
    with tempfile.TemporaryDirectory() as folder:
        solved, idle = asyncio.run(_play(config, Path(folder), {"oracle": solvable, "nop": sample}))
    findings = [
        Finding(
            f"{task.id}: its own solution {_described(outcome)}, and not 1",
            "Mend the verifier or the solution. Without a network, one that downloads its tools scores 0 in silence.",
        )
        for task, outcome in zip(solvable, solved, strict=True)
        if outcome.reward is None or outcome.reward < 1
    ]
    findings += [
        Finding(
            f"{task.id}: doing nothing {_described(outcome)}, and not 0",
            "Make the verifier write a reward of 0 for an untouched sandbox, or remove the task.",
            fatal=outcome.reward is None or outcome.reward >= 1,  # partial credit may be meant
        )
        for task, outcome in zip(sample, idle, strict=True)
        if outcome.reward is None or outcome.reward > 0
    ]
    if unsolved := len(sample) - len(solvable):
        problem = f"{unsolved} of {len(sample)} sampled task(s) have no solution, so their verifiers may never pass"
        findings.append(Finding(problem, "Add solution/solve.sh to have that checked.", fatal=False))
    return findings


async def _play(config: Config, folder: Path, tasks_by_agent: dict[str, list[Task]]) -> list[list[Outcome]]:
    places = asyncio.Semaphore(_AT_ONCE)

    async def play(agent: str, index: int, task: Task) -> Outcome:
        plain = config.model_copy(deep=True)
        bench = plain.terminal_bench_config
        bench.trials_dir, bench.harbor.name, bench.harbor.enable_reward_shaping = None, agent, False
        async with places:
            try:
                return await TrialRunner(plain, folder).run(task, f"check-{agent}-{index}", _NO_GATEWAY)
            except Exception as error:  # Harbor could not even build the trial
                return Outcome(None, Failure.of(error, infrastructure=True))

    return [
        await asyncio.gather(*(play(agent, index, task) for index, task in enumerate(tasks)))
        for agent, tasks in tasks_by_agent.items()
    ]


def _described(outcome: Outcome) -> str:
    result = "gets no reward" if outcome.reward is None else f"scores {outcome.reward:g}"
    said = outcome.failure.message if outcome.failure else outcome.details.get("verifier_output", "")
    last = " ".join(said.strip().splitlines()[-2:])[-200:]
    error = f" after {outcome.failure.lineage[0]}" if outcome.failure else ""
    return result + error + (f" ({last!r})" if last else "")

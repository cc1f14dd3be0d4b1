"""Real Harbor trials in real sandboxes, through a rollout worker, with a scripted engine."""

import asyncio
import errno
import json
import logging
import re
from pathlib import Path
from types import FunctionType

import msgspec
import pytest

from environments.sandbox.errors import SandboxKilledError
from environments.sandbox.shell import PersistentShell
from environments.terminal_bench.bash_agent import first_block
from environments.terminal_bench.environment import TerminalBench
from skyrl_core.config.load import load_config
from skyrl_core.errors import RunError
from skyrl_core.gateway.template import ChatTemplate
from skyrl_core.rollout.spool import read_group
from skyrl_core.rollout.worker import GroupRequest, RolloutWorker
from skyrl_core.trajectory import Task
from tests.support.scripted import ScriptedEngine
from tests.support.tasks import write_task

HARBOR = "terminal_bench_config.harbor"
CHECK = "if [ -f /app/sub/done ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


def block(command):
    return f"```bash\n{command}\n```"


SOLVE = block("mkdir sub && touch sub/done")


@pytest.fixture
def play(tmp_path, tokenizer):
    async def run(script, *overrides, task=None, episodes=1, window=8000, **task_options):
        defaults = [f"{HARBOR}.max_episodes=4", "generator.sampling_params.max_generate_length=400"]
        engine = ScriptedEngine(tokenizer, *script) if isinstance(script, list) else script
        template = ChatTemplate(tokenizer, [tokenizer.eos_token_id])
        worker = RolloutWorker(load_config([*defaults, *overrides]), tmp_path, 0, template, window, [engine])
        task = task or Task("a task", str(write_task(tmp_path / "a task", **{"verifier": CHECK} | task_options)))
        name = f"g{len(list(tmp_path.glob('trace_jobs/*')))}"
        try:
            summary = await worker.run_group(GroupRequest(name, 0, task, episodes, tmp_path / "group"))
        finally:
            await worker.close()
        group = read_group(tmp_path / "group")
        assert summary.episodes == [episode.summary() for episode in group.episodes]
        return group.episodes[0], engine

    return run


def ending(episode):
    return episode.treatment, episode.reward, episode.error


async def test_the_agent_keeps_its_shell_and_sees_output(play, tokenizer):
    episode, engine = await play(
        [block("mkdir sub; cd sub; echo hi"), "no block", block("touch done"), "DONE", None], f"{HARBOR}.max_episodes=9"
    )
    assert ending(episode) == ("passthrough", 1, None)
    (branch,) = episode.branches
    assert [turn.reply.token_ids for turn in branch] == engine.replies
    assert "Exit status 0.\nhi" in tokenizer.decode(branch[1].context_ids)
    assert not [name for name in logging.root.manager.loggerDict if "a_task" in name]


@pytest.mark.parametrize(
    ("script", "overrides", "options", "expected"),
    [
        (["DONE"], [], {}, ("passthrough", 0, None)),
        (["DONE"], [], {"verifier": "true"}, ("mask", None, "RewardFileNotFoundError")),
        (["DONE"], [], {"dockerfile": "FROM debian\nRUN true\n"}, ("mask", None, "SandboxError")),
        ([RuntimeError("down")], [], {}, ("mask", None, "InternalServerError")),
        ([block("seq 999")], [], {"window": 400}, ("zero", 0, "ContextLengthExceededError")),
        ([SOLVE, None], [f"{HARBOR}.override_timeout_sec=3"], {}, ("zero", 0, "AgentTimeoutError")),
        (
            [SOLVE, None],
            [f"{HARBOR}.override_timeout_sec=3", f"{HARBOR}.passthrough_exceptions=[AgentTimeoutError]"],
            {},
            ("passthrough", 1, "AgentTimeoutError"),
        ),
    ],
    ids=["failed", "no reward", "no sandbox", "dead engine", "overflow", "timeout", "passed timeout"],
)
async def test_endings(play, script, overrides, options, expected):
    episode, _ = await play(script, *overrides, **options)
    assert ending(episode) == expected
    assert (episode.summary().trained_tokens > 0) == (episode.treatment == "passthrough")


@pytest.mark.parametrize(
    ("error", "module", "treatment"),
    [
        (OSError(errno.ENOSPC, "No space left"), "agent", "mask"),
        (RuntimeError("the daemon is gone"), "harbor.environments.docker.docker", "mask"),
        (TimeoutError(), "harbor.environments.singularity", "mask"),
        (RuntimeError("the pane is gone"), "agent", "zero"),
        (SandboxKilledError("too many files"), "harbor.environments.base", "zero"),
    ],
)
async def test_faults_of_the_host_or_the_provider_are_not_the_models(play, monkeypatch, error, module, treatment):
    async def fail(*_):
        raise error

    monkeypatch.setattr(
        PersistentShell, "run", FunctionType(fail.__code__, {"__name__": module}, closure=fail.__closure__)
    )
    episode, _ = await play([SOLVE])
    assert episode.treatment == treatment


async def test_trials_keep_to_their_slots(play, tokenizer):
    scripted, running, most = ScriptedEngine(tokenizer, "DONE"), 0, 0
    full = asyncio.Event()

    async def engine(*arguments):
        nonlocal running, most
        running += 1
        most = max(most, running)
        if running == 2:
            full.set()
        await full.wait()
        await asyncio.sleep(0.3)
        running -= 1
        return await scripted(*arguments)

    await play(engine, f"{HARBOR}.n_concurrent_trials=3", "generator.num_rollout_workers=2", episodes=5)
    assert (most, len(set(scripted.seeds))) == (2, 5)


@pytest.mark.slow
async def test_terminus_2_solves_a_task_in_one_branch(play):
    def reply(keys, complete):
        commands = [{"keystrokes": keys, "duration": 1}] if keys else []
        return json.dumps({"analysis": "a", "plan": "p", "commands": commands, "task_complete": complete})

    script = [reply("mkdir sub && touch sub/done\n", False), reply("", True)]
    episode, engine = await play(script, f"{HARBOR}.name=terminus-2", f"{HARBOR}.record_terminal_session=false")
    assert ending(episode) == ("passthrough", 1, None)
    (branch,) = episode.branches
    assert [turn.reply.token_ids for turn in branch] == engine.replies and len(branch) == 3


@pytest.mark.slow
async def test_generated_tasks_reward_their_solution_and_nothing_sloppier(play, tmp_path):
    config = load_config([f"experiments_dir={tmp_path}", "data.generated_tasks.val=5"])
    for task in TerminalBench.load_tasks(config, "val"):
        solution = Path(task.source, "solution/solve.sh").read_text().strip()
        forged = "echo 1 > /logs/verifier/reward.txt"
        rewards = {solution: 1, "true": 0, "rm -rf *": 0, f"{solution}; touch extra": 0, forged: 0}
        for command, reward in rewards.items():
            episode, _ = await play([block(command), "DONE"], task=task)
            assert episode.reward == reward, (task.id, command)


def test_generated_tasks_follow_the_seed_and_validation_is_held_out(tmp_path):
    def instructions(seed, split, folder):
        sizes = ["data.generated_tasks.train=40", "data.generated_tasks.val=20"]
        config = load_config([f"experiments_dir={tmp_path / folder}", f"trainer.seed={seed}", *sizes])
        return [Path(task.source, "instruction.md").read_text() for task in TerminalBench.load_tasks(config, split)]

    def names(texts):
        return {name for text in texts for name in re.findall(r"(?:named|to|the file) ([a-z]+)", text)}

    train = instructions(1, "train", "a")
    assert train == instructions(1, "train", "b") != instructions(2, "train", "a")
    held_out = names(instructions(1, "val", "a"))
    assert held_out and not held_out & names(train)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Do this:\n```bash\nls\n```\nThen:\n```bash\npwd\n```", "ls\n"),
        ("```\r\nls\r\n```", "ls\n"),
        ("```bash\nrm -rf /tmp/unfinish", None),
        ("```python\nprint()\n```\ntext\n```bash\nls\n```", "ls\n"),
        ("```python\nprint()\n```", None),
        ("ls", None),
    ],
)
def test_first_block(reply, command):
    assert first_block(reply) == command


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\x82\xae", "damaged"), (msgspec.msgpack.encode({"format_version": 2, "group": 0}), "format version 2")],
)
def test_an_unreadable_group_file_is_named(tmp_path, content, cause):
    (tmp_path / "group").write_bytes(content)
    with pytest.raises(RunError, match=cause):
        read_group(tmp_path / "group")

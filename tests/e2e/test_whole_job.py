"""One real job: 2 learner ranks, 2 vLLM engines, 2 rollout workers, a tiny Qwen3 and three-turn Harbor trials."""

import json
import pickle
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

from skyrl_core.process import NO_PHONING_HOME
from tests.e2e.observed_job import LONG_REPLY, PROMPTS
from tests.support.fork_server import cold
from tests.support.jobs import ROOT, read_lines, tiny_job

STEPS = 4
TEST_ONLY = ["HF_HUB_OFFLINE", "GLOO_SOCKET_IFNAME"]
LOOPBACK_ONLY = [sys.executable, "-m", "tests.support.loopback_only"]


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_qwen):
    folder = tmp_path_factory.mktemp("job") / "données (1)"
    overrides = tiny_job(
        folder,
        tiny_qwen,
        "trainer.placement.policy_num_gpus_per_node=2",
        "generator.num_inference_engines=2",
        "trainer.gradient_checkpointing=true",
        "trainer.skip_zero_advantages=false",
        "trainer.epochs=2",
        f"trainer.max_steps={STEPS}",
        "trainer.eval_interval=3",
        "trainer.eval_batch_size=2",
        "trainer.eval_holds_training=true",
        "trainer.hf_save_interval=2",
        "trainer.max_prompt_length=7",
    )
    command = [sys.executable, "-m", "tests.e2e.observed_job", folder / "seen", *overrides]
    # Without this process's switches: the product has to set them itself.
    variables = {key: value for key, value in cold().items() if key not in [*NO_PHONING_HOME, *TEST_ONLY]}
    result = subprocess.run(
        [*LOOPBACK_ONLY, folder / "attempts", "up", *command], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return SimpleNamespace(
        run=folder / "run",
        result=result,
        attempts=int((folder / "attempts").read_text()),
        metrics=read_lines(folder / "run/metrics.jsonl"),
        **pickle.loads((folder / "seen").read_bytes()),
    )


def test_both_engines_match_the_learner_after_each_sync(job):
    assert [sync["version"] for sync in job.syncs] == list(range(STEPS + 1))
    for sync in job.syncs:
        assert len(sync["gaps_after"]) == 2
        assert all(max(gaps) < 1e-3 for gaps in sync["gaps_after"])


def test_without_the_sync_they_differ_and_both_checks_say_so(job):
    for sync in job.syncs[1:]:
        assert all(max(gaps) > 1e-2 for gaps in sync["gaps_before"])
        assert "disagree" in sync["probe_before"]
        assert "differs from the learner" in sync["tensors_before"]


def test_a_request_in_flight_is_held_and_goes_on_under_the_new_weights(job):
    assert len(job.spanning) == 2
    for reply, learner in job.spanning:
        assert len(reply.token_ids) == LONG_REPLY
        assert set(reply.versions) == {1, 2} and reply.versions == sorted(reply.versions)
        gaps = [abs(ours - theirs) for ours, theirs in zip(learner, reply.logprobs, strict=True)]
        switch = reply.versions.index(2)
        assert max(gaps[:switch]) > 1e-2
        assert max(gaps[switch:]) < 1e-3


def test_trials_have_several_turns_in_one_branch_and_use_the_sandbox(job, tokenizer):
    episodes = [episode for batch in job.groups for group in batch for episode in group.episodes]
    assert len(episodes) == STEPS * 2 * 5
    assert all(episode.treatment == "passthrough" and len(episode.turns) == 3 for episode in episodes)
    assert all(len(episode.branches) == 1 for episode in episodes)
    assert any("Exit status 0" in tokenizer.decode(turn.context_ids) for episode in episodes for turn in episode.turns)
    assert {episode.reward for episode in episodes} == {0.0, 1.0}


def test_fresh_data_has_no_logprob_gap_and_staleness_is_reported_truly(job):
    assert job.metrics[1]["policy/logprob_gap"] < 1e-4
    assert job.metrics[1]["policy/importance_weight"] == pytest.approx(1, abs=1e-4)
    for step, (row, batch) in enumerate(zip(job.metrics[1:], job.groups, strict=False), 1):
        turns = [turn for group in batch for episode in group.episodes for turn in episode.turns]
        assert row["async/staleness_max"] == step - 1 - min(min(turn.reply.versions) for turn in turns) <= 1
        assert row["policy/trained_tokens"] == sum(len(turn.reply.token_ids) for turn in turns)
    assert any(row["async/staleness_max"] == 1 for row in job.metrics[1:])


def test_the_run_folder_holds_each_step_and_group_once(job):
    assert [row["step"] for row in job.metrics] == list(range(STEPS + 1))
    assert {row["step"]: row["eval/tasks"] for row in job.metrics if "eval/avg_reward" in row} == {0: 3, 3: 3, 4: 3}
    assert all(
        {"reward/avg_raw_reward", "reward/avg_pass_at_5", "timing/step"} <= row.keys() for row in job.metrics[1:]
    )
    groups = read_lines(job.run / "groups.jsonl")
    assert len({(group["epoch"], group["task"]) for group in groups}) == len(groups)
    assert Counter((group["fate"], group["step"]) for group in groups) == {("trained", s + 1): 2 for s in range(STEPS)}
    summary = json.loads((job.run / "summary.json").read_text())
    assert (summary["status"], summary["step"], summary["format_version"]) == ("completed", STEPS, 1)
    assert yaml.safe_load((job.run / "config.yaml").read_text())["trainer"]["max_steps"] == STEPS
    assert len(list((job.run / "trace_jobs").iterdir())) == STEPS * 2 * 5 + 3 * 3 * 2
    assert not list((job.run / "spool").iterdir())


def test_the_export_is_the_model_that_the_engines_last_served(job, tokenizer):
    assert sorted(path.name for path in (job.run / "exports").iterdir()) == ["global_step_2", "global_step_4"]
    folder = job.run / f"exports/global_step_{STEPS}/policy"
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.config.architectures == ["Qwen3ForCausalLM"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert "lm_head.weight" not in set(file.keys())
    assert AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template
    reply = job.last_probe
    with torch.no_grad():
        logits = model(torch.tensor([PROMPTS[1] + reply.token_ids])).logits[0, len(PROMPTS[1]) - 1 : -1] / 0.7
    expected = [
        float(row[token] - row[kept].logsumexp(0))
        for row, token, kept in zip(logits, reply.token_ids, reply.kept, strict=True)
    ]
    assert reply.logprobs == pytest.approx(expected, abs=1e-3)


def test_the_console_has_plain_lines_and_no_library_noise(job):
    assert job.result.stderr == ""
    output = job.result.stdout
    about_tasks, about_training = output.split("Run folder: ")
    assert "\x1b" not in output and len(about_training.splitlines()) <= 20
    assert all("task" in line for line in about_tasks.splitlines())
    for expected in (
        f"Step {STEPS}/{STEPS}: reward",
        "before training",
        "trainer.max_prompt_length",
        "global_step_4/policy",
    ):
        assert expected in output
        assert expected in (job.run / "logs/train.log").read_text()
    assert "vllm" in (job.run / "logs/engine-1.log").read_text().lower()


def test_the_actors_and_the_engines_cores_are_forks_and_ray_runs_nothing_idle(job):
    forks = Counter(name[:14] for name, _, parent in job.processes if "skyrl_core.runtime.forks.server" in parent)
    expected = {"ray::RankActor": 2, "ray::EngineAct": 2, "ray::WorkerAct": 2, "VLLM::EngineCo": 2}
    assert torch.cuda.is_available() or {name: forks[name] for name in expected} == expected
    commands = " ".join(word for _, command, _ in job.processes for word in command[:3])
    assert "raylet" in commands
    assert not [idle for idle in ("monitor.py", "dashboard.py", "ray::IDLE") if idle in commands]


def test_nothing_tried_to_reach_an_outside_address(job):
    assert job.attempts == 0


def test_such_an_attempt_would_be_counted(tmp_path):
    # With loopback down, even loopback has no route.
    attempt = "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"
    subprocess.run([*LOOPBACK_ONLY, tmp_path / "count", "down", sys.executable, "-c", attempt], cwd=ROOT, check=True)
    assert (tmp_path / "count").read_text() == "1"

"""The simulation against cases that can be worked out by hand."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from entrypoints.plan import main
from skyrl_core.errors import UserError
from skyrl_core.planning import advice
from skyrl_core.planning.advice import make_plan
from skyrl_core.planning.model import planned_model
from skyrl_core.planning.simulation import Setup, simulate
from skyrl_core.planning.workload import EpisodeCost, GroupCost, Workload, find_workload
from skyrl_core.storage.run_folder import RunFolder
from skyrl_core.trajectory import EpisodeSummary, GroupSummary, Task
from tests.support.configs import quick_config
from tests.support.memory import save_config

HARBOR = "terminal_bench_config.harbor"
# A step is 8 episodes of 100 tokens, which one rank trains in 8 s.
SETUP = Setup(1, 1, 8, 99, 4, 2, 0, 41, math.inf, math.inf, math.inf)
WORK = Workload([GroupCost([EpisodeCost(30, 20, 10, 100)] * 2)], 100, 2, 500, "")
SHORT = ["+recipe=terminal_bench_56gpu", "trainer={max_steps:8,train_batch_size:16,policy_mini_batch_size:16}"]


@pytest.mark.parametrize(
    ("changes", "step_sec"),
    [
        ({}, 60 + 8 + 2),
        ({"slots": 2}, 4 * 60 + 8 + 2),
        ({"parallel_groups": 2}, 2 * 60 + 8 + 2),
        ({"ranks": 4}, 60 + 2 + 2),
        ({"half_speed_requests": 7}, 2 * 30 + 30 + 8 + 2),
        ({"half_speed_requests": 3, "engines": 2}, 2 * 30 + 30 + 8 + 2),
        ({"requests_per_engine": 2}, 4 * 30 + 30 + 8 + 2),
        ({"time_limit_sec": 25}, 25 + 10 + 8 + 2),
        ({"max_staleness": 1}, 60),
        ({"max_staleness": 50, "slots": 999, "parallel_groups": 999}, 8 + 2),
    ],
)
def test_a_steps_time(changes, step_sec):
    found = simulate(replace(SETUP, **changes), WORK)
    assert found.steps_per_hour == pytest.approx(3600 / step_sec)
    assert found.timed_out == ("time_limit_sec" in changes)
    assert found.staleness_max <= changes.get("max_staleness", 0)


def test_the_first_step_and_idle_shares():
    found = simulate(SETUP, WORK)
    assert (found.first_step_sec, found.learner_idle, found.slots_idle) == pytest.approx((570, 6 / 7, 1 / 7))


@pytest.mark.parametrize(
    ("overrides", "bottleneck", "key"),
    [
        (["plan.learner_tokens_per_sec=200"], "the learner", "trainer.placement.policy_num_nodes"),
        ([f"{HARBOR}.n_concurrent_trials=40"], "the concurrency", f"{HARBOR}.n_concurrent_trials"),
        (
            ["generator.num_inference_engines=2", f"{HARBOR}.override_timeout_sec=null"],
            "the engines",
            "generator.num_inference_engines",
        ),
    ],
)
def test_the_bottleneck_is_named_and_the_proposal_does_what_it_says(monkeypatch, overrides, bottleneck, key):
    overrides = [*SHORT, "plan.episode_sec=100", *overrides]
    plan = make_plan(config := quick_config(overrides))
    assert plan.bottleneck == bottleneck and key in plan.proposal
    better = quick_config([*overrides, *(f"{key}={value}" for key, value in plan.proposal.items())])
    # The searches take nearly all of the time, and a prediction does not depend on them.
    monkeypatch.setattr(advice, "find_bottleneck", lambda *_: SimpleNamespace(name="", gains={}))
    monkeypatch.setattr(advice, "find_better_setup", lambda setup, *_: setup)
    assert make_plan(better).prediction == plan.proposed
    assert plan.proposed.steps_per_hour > 1.05 * plan.prediction.steps_per_hour
    gpus = [c.learner_ranks + c.generator.num_inference_engines for c in (config, better)]
    assert gpus[0] == gpus[1]


def test_trials_that_run_into_their_limit_are_flagged(capsys):
    """With a spread of 0.5, nine in ten lie above the median times exp(-0.64)."""
    stated = ["plan.episode_sec=3414", "plan.generating_share=0", f"{HARBOR}.override_timeout_sec=1800"]
    assert main([*SHORT, *stated]) == 0
    output = capsys.readouterr().out
    assert any(f"{share}% of trials run into the 1800 s limit" in output for share in (89, 90, 91))
    assert "Bottleneck: the agent's time limit" in output and "Assumptions" in output
    assert "30.5 GiB for weights" in output and "Qwen3-8B, since none is named" in output


@pytest.mark.parametrize(("tokens", "speed"), [(16384, 5200), (32768, 3900)])
def test_the_default_speed_counts_attention(tokens, speed):
    """The speeds were estimated from the operations and the memory traffic of a traced step."""
    workload = find_workload(quick_config([*SHORT, "plan.episode_sec=1", f"plan.episode_tokens={tokens}"]))
    assert workload.learner_tokens_per_sec == pytest.approx(speed, rel=0.06)


def test_the_named_model_is_planned_for(tmp_path):
    def planned(name, *overrides):
        return planned_model(quick_config([*SHORT, f"trainer.policy.model.path={name}", *overrides]))

    dense = planned(save_config(tmp_path / "dense", "Qwen3-32B"))
    sparse = planned(save_config(tmp_path / "sparse", "Qwen3-30B-A3B"))
    assert (dense.kv_bytes_per_token, sparse.kv_bytes_per_token) == (262144, 98304)
    assert dense.kv_cache_tokens == 0 and dense.forecast(8).excess
    assert sparse.operations_per_token(1) == pytest.approx(6 * 3.04e9, rel=0.01)
    with pytest.raises(UserError, match=r"State them as plan\.parameters"):
        planned(tmp_path / "missing")
    assert planned(tmp_path / "missing", "plan.parameters=1e9").operations_per_token(1) == 6e9


def test_an_earlier_run_gives_its_costs(tmp_path):
    folder = RunFolder(quick_config([f"experiments_dir={tmp_path}", "trainer.run_name=run"]))
    folder.create()
    seconds = {"queued": 99, "starting": 1, "generating": 50, "acting": 4, "verifying": 2}
    group = GroupSummary([EpisodeSummary(1, "passthrough", None, 300, 9, seconds=seconds)] * 2, 0, None)
    for step, train in ((1, 9), (2, 3)):
        folder.record_group(0, Task("task", ""), group, step, None)
        times = {"step": 20, "wait": 18 - train, "train": train, "sync": 2, "startup": 40}
        folder.record_step(step, {f"timing/{name}": value for name, value in times.items()})
    folder.record_group(0, Task("task", ""), None, None, "run_ended")
    found = find_workload(quick_config([f"plan.from_run={folder.path}", "plan.half_speed_requests=4"]))
    assert found.groups == [GroupCost([EpisodeCost(25, 4, 3, 300)] * 2)] * 2  # it ran at 5 requests, so at half speed
    assert (found.learner_tokens_per_sec, found.sync_sec, found.startup_sec) == (200, 2, 40)


@pytest.mark.parametrize(("overrides", "cause"), [([], "plan.episode_sec"), (["plan.from_run=nowhere"], "config.yaml")])
def test_without_episode_times_it_says_what_it_needs(capsys, overrides, cause):
    assert main(overrides) == 2 and cause in capsys.readouterr().err

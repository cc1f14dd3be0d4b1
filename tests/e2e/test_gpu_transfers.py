"""Sleep, CUDA IPC and NCCL: two real ranks and a real engine of two processes, over CPU twins of the CUDA calls."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.support.jobs import ROOT, read_lines

STEPS = 2
PROCESSES = 2


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_qwen):
    folder = tmp_path_factory.mktemp("twins")
    overrides = [
        f"experiments_dir={folder}",
        f"trainer.policy.model.path={tiny_qwen}",
        "environment_class=tests.support.questions:OneQuestion",
        "trainer={run_name:run,train_batch_size:2}",
        "trainer.policy.optimizer_config.lr=3e-3",
        "generator.engine_init_kwargs={max_model_len:256,kv_cache_memory_bytes:8388608}",
        "generator.sampling_params.max_generate_length=6",
        f"trainer.placement.policy_num_gpus_per_node={PROCESSES}",
        f"generator={{inference_engine_tensor_parallel_size:{PROCESSES},num_rollout_workers:1,n_samples_per_prompt:4}}",
        f"trainer={{max_steps:{STEPS},ckpt_interval:1,eval_interval:0,eval_before_train:false}}",
        "trainer.max_restarts=0",
        "trainer.fully_async.max_staleness_steps=0",
    ]
    command = [sys.executable, "-m", "tests.e2e.twin_job", *overrides]
    variables = os.environ | {"TWINS_FOLDER": str(folder)}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output[-6000:]
    return json.loads((folder / "seen.json").read_text()) | {"folder": folder, "output": output}


def test_a_sleeping_engine_gets_each_steps_weights_by_ipc(job):
    rows = [row for row in read_lines(job["folder"] / "run/metrics.jsonl") if row["step"]]
    assert len(rows) == STEPS
    assert all(row["policy/updated"] and row["policy/logprob_gap"] < 1e-4 for row in rows)
    assert job["training"]["transport"] == "ipc"
    events = [event for event in job["training"]["events"] if event != "empty cache"]
    one_sync = ["sleep 2", "wake weights", "open buffer", "wake kv_cache"]
    # The start has two syncs, since the engine sleeps while the learner scores the probe.
    assert events == [event for event in one_sync for _ in range(PROCESSES)] * (2 + STEPS)


def test_a_parked_learner_is_saved_and_exported(job, tiny_qwen):
    run = job["folder"] / "run"
    assert (run / f"checkpoints/global_step_{STEPS}/learner/.metadata").exists()
    before = load_file(tiny_qwen / "model.safetensors")
    after = load_file(run / f"exports/global_step_{STEPS}/policy/model.safetensors")
    assert all(0 < (after[name] - weight).abs().max() < 0.02 for name, weight in before.items())


@pytest.mark.parametrize(("fault", "cause"), [("refuse ipc", "invalid resource handle"), ("stale ipc", "differs from")])
def test_ipc_that_fails_or_differs_gives_way_to_gloo_with_a_notice(job, fault, cause):
    assert job[fault]["transport"] == "gloo"
    assert all(gap < 1e-4 for gap in job[fault]["gaps"])
    assert any("weights will go over gloo" in line and cause in line for line in job["output"].splitlines())


@pytest.mark.parametrize(("name", "joins"), [("nccl", 1), ("nccl again", 0), ("nccl aborted", 1)])
def test_vllms_packed_nccl_transfer_delivers_the_weights(job, tiny_qwen, name, joins):
    events = job[name]["events"]
    assert all(gap < 1e-4 for gap in job[name]["gaps"])
    assert events.count("bucket") >= (tiny_qwen / "model.safetensors").stat().st_size // 40_000 > 8
    assert [events.count(f"join {rank}") for rank in range(1 + PROCESSES)] == [joins] * (1 + PROCESSES)
    assert events.count("empty cache") == joins * (1 + PROCESSES)


def test_a_broken_nccl_transfer_is_repeated_once(job):
    assert job["output"].count("Trying again") == 1

"""Real jobs that end early."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from tests.support.fork_server import COLD_PYTHON
from tests.support.jobs import ROOT, Family, read_lines, tiny_job, wait_until
from tests.support.models import save_tiny_model

# A terminal signals a whole process group, which a forked driver and its Ray would not be in.
MAIN = [*COLD_PYTHON, "-m", "entrypoints.main"]
SCRIPTED = [sys.executable, "-m", "tests.e2e.scripted_job"]
ENDLESS = ["trainer.epochs=1000", "trainer.max_steps=null", "generator.num_rollout_workers=1"]

# Stands for a cluster that somebody else started. It prints what a driver needs in order to join.
CLUSTER = """
import json, os, sys
from skyrl_core.runtime.ray_cluster import ray_cluster
with ray_cluster():
    import ray
    access = {name: os.environ[name] for name in ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN"]}
    print(json.dumps(access | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start():
    families = []

    def run(command, **options):
        process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options)
        families.append(Family(process.pid))
        return process, families[-1]

    yield run
    for family in families:
        family.kill()


def test_ctrl_c_on_a_terminal_leaves_a_checkpoint_and_no_process(tmp_path, start):
    """Also: a bfloat16 engine with sliding windows passes both sync checks, and staleness 0 is synchronous."""
    model = save_tiny_model(tmp_path / "model", "qwen3", sliding_layers=2)
    options = ["generator.model_dtype=bfloat16", "trainer.fully_async.max_staleness_steps=0", *ENDLESS]
    terminal, device = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    job, family = start([*MAIN, *tiny_job(tmp_path, model, *options)], stdout=device, stderr=device, env=variables)
    screen = bytearray()

    def watch():
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 65536))
        return family.look().values()

    def is_mid_trial():
        names = watch()
        assert job.poll() is None, screen.decode()
        return b"step 2/" in screen and "bwrap" in names

    wait_until(is_mid_trial)
    assert any(name.startswith("VLLM") for name in watch())
    os.killpg(job.pid, signal.SIGINT)  # as the terminal would
    wait_until(lambda: (watch(), job.poll())[1] is not None, 60)
    watch()

    assert job.returncode == 130
    wait_until(lambda: not family.alive(), 3)
    for expected in ("reward", "buffer", "trials", "left", "Run interrupted"):
        assert expected in screen.decode()
    assert "Traceback" not in screen.decode()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    metrics, groups = read_lines(tmp_path / "run/metrics.jsonl"), read_lines(tmp_path / "run/groups.jsonl")
    assert (summary["status"], summary["step"]) == ("interrupted", metrics[-1]["step"])
    assert {row["async/staleness_max"] for row in metrics[1:]} == {0}
    assert sum(group["fate"] == "trained" for group in groups) == 2 * summary["step"]
    assert {group["reason"] for group in groups if group["fate"] == "dropped"} <= {"run_ended"}

    # On two ranks now. The run's own probe fails it unless the engine serves the checkpoint's weights.
    step = summary["step"]
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("g*")] == [f"global_step_{step}"]
    changes = [
        f"trainer.max_steps={step + 1}",
        "trainer.placement.policy_num_gpus_per_node=2",
        "generator.model_dtype=float32",
    ]
    again = [sys.executable, "-m", "entrypoints.main", *tiny_job(tmp_path, model, *options, *changes)]
    output = subprocess.check_output(again, cwd=ROOT, text=True)
    assert f"Resuming after step {step}" in output and "policy_num_gpus_per_node: 1 -> 2" in output
    assert [row["step"] for row in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(step + 2))
    groups = read_lines(tmp_path / "run/groups.jsonl")
    assert len({(group["epoch"], group["task"]) for group in groups}) == len(groups) == 2 * (step + 1)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("[!.]*")}
    assert "nothing to do" in subprocess.check_output(again, cwd=ROOT, text=True)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("[!.]*")}


def test_sigterm_to_the_whole_process_group_leaves_a_checkpoint(tmp_path, tiny_qwen, start):
    """`timeout` and a shell's `kill %1` signal the group, as a terminal does when it is closed."""
    job, family = start([*MAIN, *tiny_job(tmp_path, tiny_qwen, *ENDLESS)], stdout=subprocess.PIPE)
    wait_until(lambda: job.poll() is not None or len(read_lines(tmp_path / "run/metrics.jsonl")) > 1)
    family.look()

    job.stdout.close()  # as `tee` would, which is in the group too
    os.killpg(job.pid, signal.SIGTERM)

    assert job.wait(120) == 130
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["reason"]) == ("interrupted", "received SIGTERM")
    assert (tmp_path / f"run/checkpoints/global_step_{summary['step']}").is_dir()
    assert (tmp_path / "run/report.html").exists()
    wait_until(lambda: not family.alive(), 3)


def test_on_a_joined_cluster_a_dead_engine_fails_the_run_by_name(tmp_path, tiny_qwen, start):
    cluster, cluster_family = start([sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    variables = os.environ | json.loads(cluster.stdout.readline()) | {"GATE": str(tmp_path)}
    overrides = tiny_job(tmp_path, tiny_qwen, "trainer.max_restarts=0", *ENDLESS)
    job, _ = start([*SCRIPTED, *overrides], env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: job.poll() is not None or len(read_lines(tmp_path / "run/metrics.jsonl")) > 2)
    assert job.poll() is None, job.stdout.read()

    (engine,) = [process for process, name in cluster_family.look().items() if name.startswith("ray::Scripted")]
    engine.kill()
    output = job.communicate(timeout=120)[0]

    assert job.returncode == 1
    assert "Traceback" not in output
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["status"] == "failed" and "engine-0" in summary["reason"]
    ours = ("ray::Rank", "ray::Worker")
    wait_until(lambda: not any(name.startswith(ours) for name in cluster_family.look().values()), 30)
    assert "raylet" in cluster_family.alive().values()
    cluster.communicate(timeout=60)


def test_ctrl_c_twice_during_start_up_leaves_no_process(tmp_path, tiny_qwen, start):
    job, family = start([*MAIN, *tiny_job(tmp_path, tiny_qwen, *ENDLESS)], stdout=subprocess.DEVNULL)

    def an_engine_is_loading():
        assert job.poll() is None
        engines = [process for process, name in family.look().items() if name.startswith("ray::EngineActo")]
        return engines and len(engines[0].children()) >= 2  # multiprocessing's helper, and the model's process

    wait_until(an_engine_is_loading)
    family.look()
    os.killpg(job.pid, signal.SIGINT)
    wait_until((tmp_path / "run/summary.json").exists, 60)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(60) in (130, -signal.SIGINT)
    wait_until(lambda: not family.alive(), 3)

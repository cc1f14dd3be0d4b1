"""Real jobs with the options that the other jobs leave off."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from transformers import AutoConfig

from skyrl_core.checks.teacher_servers import check_teacher_servers
from skyrl_core.config.load import load_config
from skyrl_core.errors import UserError
from skyrl_core.inference.remote import RemoteEngine, server_command
from skyrl_core.models.source import find_model
from skyrl_core.placement.layout import Node, plan_layout
from skyrl_core.runtime.engine_actor import engine_settings
from skyrl_core.runtime.teacher_actor import TeacherServerActor
from tests.support.in_process import ThisProcess
from tests.support.jobs import ROOT, Family, read_lines, tiny_job, wait_until
from tests.support.models import save_tiny_model
from tests.support.tasks import KEEP_UNSOUND, write_task
from tests.support.teachers import GROUPS_WITH_EDGES, config_of, distillation_error, scored_by, spool

SHORT = ["data.val_data=[]", "generator.num_rollout_workers=1", "terminal_bench_config.harbor.max_episodes=2"]
# At this temperature, a tiny model's nucleus has about as many tokens as a kept set may list.
ONLY_TOP_P = "generator.sampling_params={temperature:1.5,top_p:0.97,top_k:-1}"


def run(program, overrides):
    result = subprocess.run([sys.executable, "-m", program, *overrides], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_tensor_parallel_engine_reference_model_and_stretched_positions(tmp_path):
    """The run's own probe and tensor checks fail it if a shard is wrong, or only one side scales its positions."""
    model = save_tiny_model(tmp_path / "model", "qwen3", max_position_embeddings=512)
    options = [
        "generator.inference_engine_tensor_parallel_size=2",
        "generator.enable_ray_prometheus_stats=true",
        "generator.engine_init_kwargs.served_model_name=passed-through",
        "trainer.placement.colocate_all=true",
        "trainer.rope_scaling={rope_type:yarn,factor:4.0}",
        "trainer.algorithm={advantage_estimator:grpo,use_kl_loss:true,use_entropy_loss:true}",
        "trainer.policy_mini_batch_size=1",
        "trainer.update_epochs_per_batch=2",
        "trainer.policy.optimizer_config={lr:1e-4,num_warmup_steps:4}",
    ]
    run("entrypoints.main", tiny_job(tmp_path, model, *SHORT, *options))
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(row["policy/updated"], row["async/staleness_max"]) for row in metrics] == [(4, 0), (4, 0)]
    assert [row["policy/lr"] for row in metrics] == pytest.approx([1e-4 / 4, 1e-4 / 2])
    assert all(row["policy/logprob_gap"] < 1e-4 < row["policy/vocabulary_entropy"] for row in metrics)
    # The reference starts as the policy, and stays behind. With such small updates the distance only grows.
    assert 0 < metrics[0]["policy/kl"] < min(1e-2, metrics[1]["policy/kl"])
    log = (tmp_path / "run/logs/engine-0.log").read_text()
    assert "tensor_parallel_size=2" in log and "passed-through" in log
    exported = AutoConfig.from_pretrained(tmp_path / "run/exports/global_step_2/policy")
    assert exported.max_position_embeddings == 2048
    assert exported.rope_parameters == AutoConfig.from_pretrained(model).rope_parameters | {
        "rope_type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 512,
    }


async def check_as_a_teacher(folder, url, served, other):
    """The server is slow to start, so it also teaches another model, and is refused as its own model's teacher."""

    async def check(policy):
        config = config_of(policy, f"teacher.url={url}")
        await asyncio.to_thread(check_teacher_servers, config, find_model(config))
        return config

    with pytest.raises(UserError, match="has the weights that the policy starts from"):
        await check(served)
    config = await check(other)
    scored = await scored_by(TeacherServerActor(ThisProcess(), config.teacher), spool(folder, GROUPS_WITH_EDGES))
    assert distillation_error(folder, config, scored, served) < 1e-4


async def test_training_against_a_running_server(tmp_path, tiny_qwen, tiny_llama, reserve_port):
    port = reserve_port()
    remote = ["generator.run_engines_locally=false", f"generator.remote_inference_engine_urls=[127.0.0.1:{port}]"]
    overrides = tiny_job(tmp_path, tiny_qwen, *SHORT, *remote, ONLY_TOP_P)

    def settings(*changes):
        config = load_config([*overrides, *changes])
        model = find_model(config)
        return engine_settings(config, model, plan_layout(config, [Node(2, 0, 2**34)], model))

    async def refusal(*changes):
        engine = RemoteEngine(settings(*changes), f"127.0.0.1:{port}")
        with pytest.raises(RuntimeError, match="Start it with: env ") as error:
            await engine.start()
        await engine.close()
        return str(error.value)

    def is_up():
        assert server.poll() is None, (tmp_path / "server.log").read_text()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    assert "does not answer" in await refusal()
    command = [*shlex.split(server_command(settings())), "--host", "127.0.0.1", "--port", str(port)]
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "VLLM_HOST_IP": "127.0.0.1"}
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(
            command, env=os.environ | variables | {"RES_OPTIONS": "attempts:0"}, stdout=log, stderr=log
        )
    family = Family(server.pid)
    try:
        wait_until(is_up)
        assert "dtype=float32 (needs bfloat16)" in await refusal("generator.model_dtype=bfloat16")
        await check_as_a_teacher(tmp_path / "taught", f"http://127.0.0.1:{port}/v1", tiny_qwen, tiny_llama)
        run("entrypoints.main", overrides)
        assert httpx.get(f"http://127.0.0.1:{port}/weight_info").json() == {"weight_version": "2"}
        assert httpx.get(f"http://127.0.0.1:{port}/is_paused").json() == {"is_paused": False}
    finally:
        family.kill()
        server.wait()
    metrics = read_lines(tmp_path / "run/metrics.jsonl")
    assert [row["policy/updated"] for row in metrics] == [1, 1] and metrics[0]["policy/logprob_gap"] < 1e-4


def test_the_full_check(tmp_path, tiny_qwen):
    task = write_task(tmp_path / "mine", "echo 0 > /logs/verifier/reward.txt")
    options = [f"data.train_data=[{task}]", "trainer.train_batch_size=1", "check.level=full", ONLY_TOP_P]
    output = run("entrypoints.check", tiny_job(tmp_path, tiny_qwen, *SHORT, *options))
    for expected in ("Playing one episode", "of 2048 tokens", "4096 tokens in a micro-batch", "The full check passed"):
        assert expected in output
    assert output.count("mean gap") == 2 and not (tmp_path / "run").exists()


def test_evaluate(tmp_path, tiny_qwen):
    for name, verdict in (("easy", "echo 1"), ("hard", "echo 0"), ("harder", "echo 0")):
        write_task(tmp_path / "mine" / name, f"{verdict} > /logs/verifier/reward.txt")
    write_task(
        tmp_path / "mine/unscored", "cat /app/solved > /logs/verifier/reward.txt", solution="echo 1 > /app/solved"
    )
    options = [f"data.train_data=[{tmp_path / 'mine'}]", "generator.eval_n_samples_per_prompt=3", KEEP_UNSOUND]
    output = run("entrypoints.evaluate", tiny_job(tmp_path, tiny_qwen, *SHORT, *options))
    assert "pass@3: 0.250, 95% interval 0.046 to 0.699, over 4 task(s)" in output
    assert "RewardFileEmptyError/zero 3" in output and "0 of 12 episodes lost to infrastructure" in output
    result = json.loads((tmp_path / "run/evaluation.json").read_text())
    assert list(result["scores"]) == ["mean_reward", "pass_at_1", "pass_at_2", "pass_at_3"]
    assert [task["rewards"] for task in result["tasks"]] == [[1] * 3, [0] * 3, [0] * 3, [0] * 3]
    assert not list((tmp_path / "run/logs").glob("learner*")) and not list((tmp_path / "run/exports").iterdir())

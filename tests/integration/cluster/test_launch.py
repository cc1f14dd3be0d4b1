"""What `launch` does before it needs a cluster."""

import os
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import yaml

from entrypoints.launch import main
from skyrl_core.checks.notices import notices
from skyrl_core.cluster import slurm
from skyrl_core.cluster.chain import Link, reason_to_stop
from skyrl_core.cluster.job import read_job
from skyrl_core.cluster.profile import load_profile, seconds_of
from skyrl_core.config.load import load_config
from skyrl_core.errors import UserError
from tests.support.jobs import ROOT, tiny_job
from tests.support.recipes import REFERENCE, needs_recipes

LARGE = "+recipe=terminal_bench_56gpu"
HARBOR = "terminal_bench_config.harbor"


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert main(["--dry_run", "--job_name", "run", *arguments]) == 0
        return tmp_path / "experiments/run/dry_run"

    return run


def directives(folder):
    lines = (folder / "job.sbatch").read_text().splitlines()
    return {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}


@needs_recipes
def test_a_dry_run_of_the_reference_recipe_needs_no_slurm_network_or_heavy_library(tmp_path):
    flags = ["--rl_config", REFERENCE, "--model_path", "Qwen/Qwen3-8B", "--train_data", '["org/a", "org/b"]']
    flags += ["--num_nodes", "14", "--job_name", "arm0", "--experiments_dir", tmp_path, "--max_restarts", "5"]
    offline = [sys.executable, "-m", "tests.support.loopback_only", tmp_path / "attempts", "down"]
    command = [*offline, sys.executable, "-X", "importtime", "-m", "entrypoints.launch", *flags, "--dry_run"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": ""}, capture_output=True, text=True, check=True)
    assert "Job: 14 node(s) x 4 GPU(s), in up to 6 link(s)" in done.stdout
    assert {"--nodes=14", "--gres=gpu:4", "--signal=B:USR1@600"} <= directives(tmp_path / "arm0/dry_run")
    assert (tmp_path / "attempts").read_text() == "0"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "ray", "vllm", "harbor", "transformers", "litellm"}


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck, which Debian has under that name")
@pytest.mark.parametrize("cluster", ["slurm", "gh200_offline"])
@pytest.mark.parametrize("name", ["run", "Zoë's `id` $HOME\"; #"])
def test_the_script_passes_shellcheck(dry_run, cluster, name):
    modules = ["cluster.modules=[GCC/13.3,CUDA]"] * (cluster != "slurm")
    folder = dry_run(LARGE, "--cluster", cluster, "--job_name", name, *modules).parents[1] / name / "dry_run"
    assert {"--nodes=14", "--gres=gpu:4"} <= directives(folder)
    done = subprocess.run(["shellcheck", folder / "job.sbatch"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("arguments", "nodes", "gpus"),
    [
        (f"{LARGE} cluster.gpus_per_node=8", 7, 8),
        (f"{LARGE} generator.num_inference_engines=5", 4, 4),
        (f"{LARGE} generator={{num_inference_engines:3,inference_engine_tensor_parallel_size:3}}", 5, 4),
        (
            f"{LARGE} trainer.placement.colocate_all=true generator.num_inference_engines=8 cluster.gpus_per_node=8",
            2,
            4,
        ),
        (
            f"{LARGE} generator={{run_engines_locally:false,num_inference_engines:1,remote_inference_engine_urls:[a]}}",
            2,
            4,
        ),
        ("+recipe=terminal_bench_8gpu --num_nodes 1", 1, 8),
        ("+recipe=terminal_bench_8gpu", 2, 4),
        ("+recipe=terminal_bench_1gpu", 1, 1),
        ("+recipe=terminal_bench_1gpu --cluster gh200_offline", 1, 1),
        ("+recipe=terminal_bench_1gpu --num_nodes 2", 2, 1),
        ("+recipe=terminal_bench_1gpu generator.gpu_memory_utilization=0.9 --num_nodes 1", 1, 2),
        ("--cluster gh200_offline generator.gpu_memory_utilization=0.8", 1, 2),
        ("cluster.gpus_per_node=1 --num_nodes 1", 1, 1),
    ],
)
def test_the_size_follows_from_the_config(dry_run, arguments, nodes, gpus):
    assert {f"--nodes={nodes}", f"--gres=gpu:{gpus}"} <= directives(dry_run(*arguments.split()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{LARGE} --num_nodes 13", "8 learner and 48 engine GPU(s) take 14 node(s) of 4"),
        (f"{LARGE} --num_nodes 15", "--num_nodes 15 does not fit"),
        (f"{LARGE} cluster.gpus_per_node=2", "needs 4 GPUs on one node"),
        ("--skyrl_override trainer.sed=1", "Did you mean trainer.seed?"),
        ("--cluster jupiter", "nor one of gh200_offline, kubernetes, slurm"),
        ("--cluster ./none.yaml", "none.yaml cannot be read"),
        ("+cluster.acount=x", "Did you mean account?"),
        ("cluster.account=a;b", "account: String should match"),
        ("cluster.proxy.bypass=[10.0.0.0/99]", "proxy.bypass"),
        ("cluster.environment.HF_TOKEN=hf_abc", "HF_TOKEN would be written to the run folder"),
        ("cluster.environment.https_proxy=http://me:hf_abc@proxy", "https_proxy would be written"),
        ("--time_limit 12h", "time_limit: write MINUTES"),
        ("--time_limit 5 cluster.checkpoint_before_sec=300", "leaves nothing of the time limit"),
        ("--max_restarts 1 trainer.ckpt_interval=0", "needs checkpoints"),
        ("--job_name a/b", "trainer.run_name"),
        ("--replace", "--replace is for Kubernetes"),
        ("--status none", "holds no launched run"),
        ("--job_name run", "squeue is not on PATH"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    assert main(arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error and "hf_abc" not in error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("flag", ["--train_data", "--job_name", "--experiments_dir", "--cancel"])
def test_an_empty_value_is_refused(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main([flag, ""])
    assert f"{flag} is empty" in capsys.readouterr().err


def test_the_job_gets_exactly_the_config_and_no_file_has_a_secret(dry_run, monkeypatch):
    monkeypatch.setenv("PROVIDER_TOKEN", "0123456789abcdef")
    settings = [
        f"{HARBOR}.extra_body={{api_key_2:sk-literal,note:'1e-6'}}",
        f"{HARBOR}.environment_kwargs={{headers:['Bearer ${{oc.env:PROVIDER_TOKEN}}']}}",
        f"{HARBOR}.response_prefix='\\${{not.a.key}} \"é\" $(id)'",
        "generator.remote_inference_engine_urls=['http://me:sk-literal@host']",
        "trainer.resume_mode=null",
        "trainer.max_prompt_length=512",
    ]
    folder = dry_run(
        "--train_data", "Zoë's tasks, 2", "--skyrl_override", "trainer.seed=1", "trainer.seed=2", *settings
    )
    assert not [path for path in folder.iterdir() if "sk-literal" in path.read_text() or "0123456" in path.read_text()]
    with pytest.raises(UserError, match="SKYRL_CORE_SECRET_0, which is not set"):
        load_config([f"resolved_config={folder}/config.yaml"])
    for index, secret in enumerate(["http://me:sk-literal@host", "Bearer 0123456789abcdef", "sk-literal"]):
        monkeypatch.setenv(f"SKYRL_CORE_SECRET_{index}", secret)
    found = load_config([f"resolved_config={folder}/config.yaml", "trainer.epochs=3"])
    place = [f"experiments_dir={folder.parents[1]}", "trainer.run_name=run", 'data.train_data=["Zoë\'s tasks, 2"]']
    expected = load_config([*settings, *place, "trainer.seed=2", "trainer.epochs=3"])
    assert found.model_dump() == expected.model_dump()
    assert found.terminal_bench_config.harbor.response_prefix == '${not.a.key} "é" $(id)'
    assert notices(found) == notices(expected)


@pytest.mark.parametrize("level", ["tasks", "full"])
def test_a_deeper_check_is_one_job_that_does_not_train(dry_run, level):
    job = read_job(dry_run(f"check.level={level}", "--max_restarts", "2"))
    assert (job.program, job.links) == ("entrypoints.check", 1)


def test_a_profile_takes_its_overlay_and_then_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlay = "account: 1234\r\nqos: low\r\nenvironment:\r\n  NCCL_DEBUG: WARN\r\n"
    (tmp_path / "gh200_offline.local.yaml").write_bytes(overlay.encode("utf-8-sig"))
    profile = load_profile("gh200_offline", ["qos=high", "proxy=null"])
    assert (profile.account, profile.qos, profile.partition, profile.proxy) == ("1234", "high", "booster", None)
    assert {"NCCL_DEBUG", "WANDB_MODE"} <= profile.environment.keys()
    (tmp_path / "mine.yaml").write_text("time_limit: 12:00:00")
    assert load_profile("mine.yaml").time_limit == "12:00:00"


SINFO = """cpu|128|256000|(null)
gpu*|64|512000|gpu:a100:4(S:0-1),tmp:100G
gpu*|96|1024000|gpu:h100:8(S:0,1)
large|288|878000|gpu:4
mig|32|64000|gpu:1g.5gb:6,gpu:3g.20gb:2"""


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ("", "--cpus-per-task=24 --mem=230400M"),
        ("cluster.partition=large", "--cpus-per-task=144 --mem=395100M"),
        ("cluster.directives=[--partition=mig]", "--cpus-per-task=8 --mem=14400M"),
        ("cluster.partition=large generator.num_inference_engines=3", "--exclusive --mem=0"),
        ("cluster.cpus_per_node=4 cluster.memory=20G", "--cpus-per-task=4 --mem=20G"),
        ("cluster.partition=cpu cluster.gpus_per_node=0 cluster.cpus_per_node=32", "--cpus-per-task=32 --mem=57600M"),
        ("cluster.directives=[--mem-per-cpu=2G]", "--cpus-per-task=24 --mem-per-cpu=2G"),
        ("cluster.directives=[--exclusive]", "--exclusive --mem=0"),
        (LARGE, "--exclusive --mem=0"),
        (f"{LARGE} cluster.memory=null", "--exclusive"),
    ],
)
def test_a_job_asks_for_whole_nodes_or_for_the_share_of_its_gpus(dry_run, tmp_path, monkeypatch, arguments, asked):
    for name, script in {"sinfo": f"echo '{SINFO}'", "sbatch": "echo 7", "scontrol": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = dry_run("cluster.gpus_per_node=8", "generator.gpu_memory_utilization=0.8", *arguments.split())
    slurm.submit(read_job(folder), {})
    assert {text for text in directives(folder) if text.startswith(("--cpus", "--mem", "--excl"))} == set(asked.split())


def test_time_limits_mean_what_they_mean_to_slurm():
    limits = {"90": 5400, "1:30": 90, "12:00:01": 43201, "1-2": 93600, "1-0:30": 88200, "2-0:0:5": 172805}
    assert {limit: seconds_of(limit) for limit in limits} == limits


@pytest.mark.parametrize(
    ("history", "ends"),
    [
        ("failed+0", False),
        ("failed+0 failed+0", True),
        ("failed+0 interrupted+0 failed+0", True),
        ("failed+0 failed+2 failed+0", False),
        ("failed+0 interrupted+1 failed+0", False),
        ("interrupted+0 interrupted+0", False),
        ("interrupted+3 completed+1", True),
    ],
)
def test_when_a_chain_ends(history, ends):
    links = [Link("1", 5, 5 + int(link[-1]), link[:-2]) for link in history.split()]
    assert bool(reason_to_stop(links)) == ends


def test_nothing_stays_queued_after_a_refusal_or_for_a_finished_run(tmp_path, tiny_qwen, monkeypatch, capsys):
    scripts = {
        "squeue": "true",
        "sinfo": "true",
        "sbatch": 'case "$*" in *7:8*) echo over the limit >&2; exit 1;; *any:7*) echo 8;; *) echo "7;c";; esac',
        "scancel": f'echo "$@" >{tmp_path}/cancelled',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    arguments = [*tiny_job(tmp_path, tiny_qwen), "--max_restarts", "3"]
    variables = {"DAYTONA_API_URL": "$PATH", "HF_DATASETS_OFFLINE": "1", "TMPDIR": "/on/the/nodes"}
    with patch.dict(os.environ):
        profile = [f"cluster.environment.{name}={value}" for name, value in variables.items()]
        assert main([*arguments, *profile, "trainer.policy.model.path=/no/model"]) == 2
        assert [name for name, value in variables.items() if os.getenv(name) == os.path.expandvars(value)] == [
            "DAYTONA_API_URL"
        ]
    assert "/no/model does not exist" in capsys.readouterr().err
    assert main(arguments) == 2
    assert "sbatch failed: over the limit" in capsys.readouterr().err
    assert (tmp_path / "cancelled").read_text() == "8 7\n"

    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(load_config(arguments[:-2]).model_dump()))
    (tmp_path / "run/summary.json").write_text('{"status": "completed"}')
    assert main(arguments) == 0
    assert "is complete, so nothing is submitted" in capsys.readouterr().out


def test_a_sweep_is_a_job_for_each_run_and_one_name_for_status(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    in_queue = set()

    def submit(job, secrets):
        in_queue.add(job.folder)
        return ["7"]

    monkeypatch.setattr(slurm, "queued", lambda folder: {"7": "PENDING"} if folder in in_queue else {})
    monkeypatch.setattr(slurm, "submit", submit)
    monkeypatch.setattr("entrypoints.launch._prepare", lambda job, config: True)
    sweep = ["-m", "--job_name", "grid", "generator.num_inference_engines=1,3", "generator.gpu_memory_utilization=0.8"]
    assert main([*sweep, "cluster.gpus_per_node=2", "--num_nodes", "1"]) == 2 and not in_queue  # the second needs two
    sweep.append("cluster.gpus_per_node=4")
    assert main([*sweep, "trainer.seed=1,2"]) == 0
    found = {}
    for folder in in_queue:
        config = load_config([f"resolved_config={folder / 'config.yaml'}"])
        found[folder.parent.name] = (read_job(folder).gpus, config.trainer.seed, config.trainer.sweep)
    assert found == {
        f"grid-num_inference_engines_{engines}-seed_{seed}": (engines + 1, seed, "grid")
        for engines in (1, 3)
        for seed in (1, 2)
    }
    capsys.readouterr()
    assert main([*sweep, "trainer.seed=1,2,3"]) == 2 and len(in_queue) == 6
    assert "4 of 6 runs were not submitted" in capsys.readouterr().err
    assert main(["--status", "grid"]) == 0
    assert capsys.readouterr().out.count("7  PENDING") == 6
    assert main(["--status", "grid-num_inference_engines_1"]) == 2

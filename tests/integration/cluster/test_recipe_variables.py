"""A recipe's variables, its container and its object storage, and every recipe of the original stack as a job."""

import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from entrypoints.launch import main as launch
from skyrl_core.checks.unused_keys import idle_keys
from skyrl_core.cluster.job import read_job
from skyrl_core.config.generic import generic_settings
from skyrl_core.config.load import load_config
from skyrl_core.errors import UserError
from skyrl_core.jobs.shell import run_in_shell
from skyrl_core.runtime.backend import ActorOptions
from skyrl_core.runtime.fleet import Fleet
from tests.support.configs import quick_config

RECIPE = """\
terminal_bench:
  trials_dir: s3://bucket/trace_jobs
container:
  sif: /images/original.sif
  binds: [/scratch]
  extra_env:
    NCCL_DEBUG: INFO
    APPTAINERENV_NCCL_P2P_DISABLE: 1
    TRITON_LIBCUDA_PATH: /.singularity.d/libs
extra_env:
  NCCL_DEBUG: WARN
  VLLM_USE_FLASHINFER_SAMPLER: false
  VLLM_OF_A_FORK: "1"
  SKYRL_GDN_MASK_FLA: "1"
  CUDA_VISIBLE_DEVICES: 0
  TRITON_CACHE_DIR: ${SCRATCH}/triton
  SERVICE_TOKEN: not-for-the-run-folder
"""
PLAIN = {"NCCL_DEBUG": "WARN", "NCCL_P2P_DISABLE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
IN_FORCE = PLAIN | {"TRITON_CACHE_DIR": "/fast/triton", "SERVICE_TOKEN": "not-for-the-run-folder"}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return f"rl_config={tmp_path / 'recipe.yaml'}"


def test_the_driver_and_the_actors_get_the_variables_that_are_not_reported(recipe, tmp_path):
    config = load_config([recipe])
    with patch.dict(os.environ, SCRATCH="/fast"):
        before = dict(os.environ)
        run_in_shell(SimpleNamespace(config=config, runs_engines=False, prepare=lambda progress: None))
        assert dict(os.environ) == before | IN_FORCE
        fleet = SimpleNamespace(_config=config, _backend=SimpleNamespace(spawn=lambda options, kind: options.variables))
        assert Fleet._spawn(fleet, ActorOptions(tmp_path, {"OURS": "1"}), object) == IN_FORCE | {"OURS": "1"}
    assert {key for keys in idle_keys(config).values() for key in keys} == {
        "terminal_bench_config.trials_dir",
        "container.sif",
        "container.binds",
        "container.extra_env.TRITON_LIBCUDA_PATH",
        "extra_env.VLLM_OF_A_FORK",
        "extra_env.SKYRL_GDN_MASK_FLA",
        "extra_env.CUDA_VISIBLE_DEVICES",
    }
    assert generic_settings(config).trials_folder(tmp_path) == tmp_path / "trace_jobs"


def test_a_launch_gives_them_to_every_node_and_writes_no_secret(recipe, tmp_path):
    assert launch(["--dry_run", "--job_name", "run", "--experiments_dir", str(tmp_path), recipe]) == 0
    folder = tmp_path / "run/dry_run"
    assert read_job(folder).profile.environment.items() >= PLAIN.items()
    assert not any("not-for-the-run-folder" in file.read_text() for file in folder.iterdir())


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.ckpt_path=s3://bucket/run", r"Not supported: object storage \(trainer.ckpt_path\)"),
        ("trainer.export_path=gs://bucket/run", r"Not supported: object storage \(trainer.export_path\)"),
        ("extra_env.A-B=1", r"extra_env\.A-B"),
        ("extra_env.NAME=[1]", r"extra_env\.NAME"),
    ],
)
def test_a_mistake_is_named(override, cause):
    with pytest.raises(UserError, match=cause):
        quick_config([override])

"""The job on real GPUs. Its own probe and tensor checks fail the run if a sync is wrong."""

import subprocess
import sys

import pytest
import torch

from tests.support.jobs import ROOT, read_lines, tiny_job

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


@pytest.mark.parametrize(("gpus", "colocate", "transport"), [(1, True, "gloo"), (2, False, "nccl")])
def test_a_job_on_gpus(tmp_path, tiny_qwen, gpus, colocate, transport):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA GPU(s)")
    overrides = tiny_job(tmp_path, tiny_qwen, f"trainer.placement.colocate_all={colocate}")
    output = subprocess.check_output([sys.executable, "-m", "entrypoints.main", *overrides], cwd=ROOT, text=True)
    assert "on cuda" in output and f"sync over {transport}" in output
    assert [row["policy/updated"] for row in read_lines(tmp_path / "run/metrics.jsonl")[1:]] == [1, 1]

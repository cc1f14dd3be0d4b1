"""Which GPUs and drivers a run accepts."""

import pytest

from skyrl_core.placement.gpus import Gpu, GpuSurvey, survey_gpus

H100 = Gpu("NVIDIA H100", 81559 * 2**20, 9.0)
T4 = Gpu("Tesla T4", 15360 * 2**20, 7.5)


@pytest.mark.parametrize(
    ("gpus", "driver_cuda", "offered", "expected"),
    [
        ([H100], 13, 1, None),
        ([H100], 14, 1, None),
        ([H100], 12, 1, "runs CUDA 12, and torch needs 13. Update it to 580 or later"),
        ([T4], 13, 1, "Tesla T4 is older than Ampere"),
        ([T4, H100], 13, 2, "Tesla T4 is older than Ampere"),
        ([T4, H100], 13, 1, None),
        ([T4], 12, 0, None),
        ([], None, 8, None),
    ],
)
def test_only_what_is_known_to_be_too_old_is_refused(gpus, driver_cuda, offered, expected):
    reason = GpuSurvey(gpus, driver_cuda, torch_cuda=13).why_unusable(offered)
    assert expected in reason if expected else reason is None


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo 'Tesla T4, 15360, 7.5'; echo 'NVIDIA H100, 81559, 9.0'", [T4, H100]),
        ("echo 'NVIDIA GB10, [N/A], 12.1'", []),
        ("echo 'NVIDIA-SMI has failed'; exit 9", []),
    ],
)
def test_the_survey_reads_nvidia_smi_and_torchs_build(tmp_path, monkeypatch, script, expected):
    import torch

    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    survey = survey_gpus()
    assert survey.gpus == expected
    assert survey.memory_sizes == ((H100.memory_bytes,) if expected else ())
    assert torch.version.cuda.startswith(f"{survey.torch_cuda}.")

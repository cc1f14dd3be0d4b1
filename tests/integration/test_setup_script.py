"""What `scripts/setup` says of a machine's GPUs before it installs the packages."""

import os
import shutil
import subprocess

import pytest

from tests.support.jobs import ROOT

OLD_DRIVER = "NVIDIA's driver is 550.54.15, and CUDA 13 needs 580"
OLD_GPU = "the GPU Tesla T4 is older than Ampere"


@pytest.mark.parametrize(
    ("driver", "gpu", "warnings"),
    [
        ("550.54.15", "NVIDIA H100, 9.0", [OLD_DRIVER]),
        ("580.65.06", "Tesla T4, 7.5", [OLD_GPU]),
        ("580.65.06", "NVIDIA B200, 10.0", []),
    ],
)
def test_an_old_driver_or_gpu_is_named_before_the_install(tmp_path, driver, gpu, warnings):
    for folder in ("scripts", "bin"):
        (tmp_path / folder).mkdir()
    for name in ("scripts/setup", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    programs = dict.fromkeys(["bwrap", "tmux", "skopeo", "cc"], "") | {
        "ldconfig": "echo libseccomp.so.2",
        "nvidia-smi": f"case $1 in *driver_version) echo '{driver}' ;; *) echo '{gpu}' ;; esac",
        "uv": "[ $1 = --version ] || exit 7",
    }
    for name, script in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}

    done = subprocess.run([tmp_path / "scripts/setup"], env=variables, capture_output=True, text=True)

    assert done.returncode == 7, done.stderr  # the install's first step
    assert [warning for warning in (OLD_DRIVER, OLD_GPU) if warning in done.stderr] == warnings

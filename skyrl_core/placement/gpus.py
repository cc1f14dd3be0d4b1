"""What a node's GPUs and driver are, and whether torch and vLLM can run on them. It imports neither."""

import csv
import ctypes
import runpy
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

_AMPERE = 8.0
"""The first compute capability that has bfloat16."""
_FIRST_DRIVER = {12: 525, 13: 580}
"""The oldest NVIDIA driver for each major version of CUDA."""
_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]


@dataclass(frozen=True)
class Gpu:
    """One GPU, as `nvidia-smi` describes it."""

    name: str
    memory_bytes: int
    compute_capability: float


@dataclass(frozen=True)
class GpuSurvey:
    """What could be learnt about one node. A GPU or a version that is unknown is never held against it."""

    gpus: list[Gpu]
    driver_cuda: int | None
    """The newest major version of CUDA that the driver runs, with any compatibility package."""
    torch_cuda: int | None
    """The major version of CUDA that torch was built for."""

    @property
    def usable(self) -> list[Gpu]:
        """The GPUs that are new enough."""
        return [gpu for gpu in self.gpus if gpu.compute_capability >= _AMPERE]

    @property
    def memory_sizes(self) -> tuple[int, ...]:
        """The bytes of each usable GPU, those that `CUDA_VISIBLE_DEVICES` hides included."""
        return tuple(gpu.memory_bytes for gpu in self.usable)

    def why_unusable(self, offered: int) -> str | None:
        """Returns why a job cannot have the `offered` GPUs that Ray counts, if it cannot."""
        if not offered:
            return None
        if self.driver_cuda and self.torch_cuda and self.driver_cuda < self.torch_cuda:
            first = _FIRST_DRIVER.get(self.torch_cuda)
            advice = f"Update it to {first} or later" if first else "Update it"
            return f"its NVIDIA driver runs CUDA {self.driver_cuda}, and torch needs {self.torch_cuda}. {advice}"
        # nvidia-smi also lists the GPUs that CUDA_VISIBLE_DEVICES hides, such as an old one for the display.
        old = [gpu for gpu in self.gpus if gpu not in self.usable]
        if old and len(self.usable) < offered:
            return f"its {old[0].name} is older than Ampere, and has no bfloat16. Use newer GPUs"
        return None


def survey_gpus() -> GpuSurvey:
    """Looks at this machine."""
    return GpuSurvey(gpus=_listed_gpus(), driver_cuda=_driver_cuda(), torch_cuda=_torch_cuda())


def _listed_gpus() -> list[Gpu]:
    try:
        rows = csv.reader(subprocess.check_output(_QUERY, timeout=60, text=True).splitlines())
        return [Gpu(name, int(mebibytes) * 2**20, float(capability)) for name, mebibytes, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def _driver_cuda() -> int | None:
    version = ctypes.c_int()  # 1000 x major + 10 x minor
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def _torch_cuda() -> int | None:
    spec = find_spec("torch")
    assert spec and spec.origin
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None

"""A vLLM platform plugin that runs the official wheel, which has no CPU kernels, on a CPU.

vLLM's scheduler, prefix cache, model code and weight updates all run unchanged. Only the kernels are ours.
"""

import os

from skyrl_core.process import collect_less_often

ENABLE_VARIABLE = "SKYRL_CORE_CPU_ENGINE"
MOST_THREADS_VARIABLE = "SKYRL_CORE_CPU_ENGINE_MOST_THREADS"
"""How many threads an engine's process may use while the machine is otherwise idle."""

ENVIRONMENT = {
    ENABLE_VARIABLE: "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Latent attention then runs as ordinary attention, with the same result.
    "VLLM_MLA_DISABLE": "1",
    # "cpu" would make vLLM skip its plugins.
    "VLLM_TARGET_DEVICE": "cuda",
    # Not empty: vLLM takes that for a Ray worker whose GPU comes later, and keeps Triton on.
    "CUDA_VISIBLE_DEVICES": "-1",
}


def platform_name() -> str | None:
    """Names our platform to vLLM's plugin loader, but only in our own CPU engines, to leave other uses alone."""
    if os.environ.get(ENABLE_VARIABLE) != "1":
        return None
    collect_less_often()  # this is the first of our code to run in the model's process
    return f"{__name__}.platform.TorchCpuPlatform"

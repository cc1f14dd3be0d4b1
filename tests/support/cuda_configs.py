"""Builds vLLM's config for CUDA from our engines' settings, with a stand-in for the driver of eight H100s.

vLLM chooses its real CUDA platform, and loads its real kernel libraries. No kernel runs.

usage: python -m tests.support.cuda_configs FOLDER    (it reads settings.pickle, and writes configs.json)
"""

import ctypes
import json
import os
import pickle
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

NO_DEVICE = 100


def load_stand_in_driver(folder):
    """Loads a `libcuda.so.1` that has every function which vLLM's libraries need. Each answers "no device"."""
    libraries = Path(find_spec("vllm").origin).parent
    files = [*libraries.glob("*.so"), *libraries.glob("vllm_flash_attn/*.so")]
    needed = set(re.findall(r"\bcu[A-Z]\w+", subprocess.check_output(["nm", "-Du", *files], text=True)))
    source = "".join(f"int {name}(void) {{ return {NO_DEVICE}; }}\n" for name in needed)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)


def pretend_to_have_gpus():
    """Replaces NVML, which vLLM asks for the platform."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM takes that for a worker whose GPU comes later, and keeps Triton on
    from vllm.third_party import pynvml as nvml

    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: 8
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetName = lambda _: "NVIDIA H100 80GB HBM3"
    nvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
    nvml.nvmlDeviceGetCudaComputeCapability = lambda _: (9, 0)
    nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(total=81559 * 2**20)


def describe(settings):
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.import_utils import resolve_obj_by_qualname

    try:
        config = settings.engine_args().create_engine_config(UsageContext.ENGINE_CONTEXT)
        resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)
        receiver = WeightTransferEngineFactory._resolve_engine(config.weight_transfer_config.backend)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {
        "device": config.device_config.device_type,
        "receiver": receiver.__name__,
        "sleeps": config.model_config.enable_sleep_mode and config.model_config.enable_cumem_allocator,
        "has_graphs": config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        "schedules_asynchronously": config.scheduler_config.async_scheduling,
        "group_timeout": config.parallel_config.distributed_timeout_seconds,
    }


def chosen_attention():
    """What vLLM chooses by itself: for keys in heads, for latent ones, and for the prefill of latent ones."""
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.mla.prefill.base import MLADimensions
    from vllm.v1.attention.backends.mla.prefill.selector import MLAPrefillSelectorConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

    with patch("torch.empty"), patch("vllm.utils.platform_utils.num_compute_units"):  # the import takes GPU memory
        import_module("vllm.v1.attention.backends.mla.cutlass_mla")
    chosen = {}
    for gpu, major in {"A100": 8, "H100": 9, "B200": 10}.items():
        capability = staticmethod(lambda *_, major=major, **__: DeviceCapability(major, 0))
        with (
            patch.object(type(current_platform), "get_device_capability", capability),
            set_current_vllm_config(VllmConfig()),
        ):
            for name, size, cache in [("heads", 128, "auto"), ("fp8", 128, "fp8"), ("latent", 576, "auto")]:
                wanted = AttentionSelectorConfig(size, torch.bfloat16, cache, None, use_mla=name == "latent")
                chosen[f"{gpu} {name}"] = current_platform.get_attn_backend_cls(None, wanted, 32).rpartition(".")[2]
            sizes = MLADimensions(qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256)
            wanted = MLAPrefillSelectorConfig(dtype=torch.bfloat16, mla_dimensions=sizes)
            chosen[f"{gpu} prefill"] = current_platform.get_mla_prefill_backend_cls(wanted).__name__
    return chosen


def fuses_all_reduce():
    """Whether Qwen3.5's layers on two GPUs with an NVSwitch would call FlashInfer's all-reduce."""
    import torch
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as fused

    states = Mock(dtype=torch.bfloat16, shape=(8, 4096), dim=lambda: 2)
    with patch.multiple(fused, get_tp_group=Mock(), get_tensor_model_parallel_rank=Mock(), get_fi_ar_workspace=Mock()):
        return fused._can_use_flashinfer(states, 2)[0]


def main(folder):
    from skyrl_core.inference.kernels import keep_kernels_local

    load_stand_in_driver(folder)
    pretend_to_have_gpus()
    os.environ["CUDA_HOME"] = str(folder)  # a toolkit, with which vLLM would use FlashInfer
    os.environ["PATH"] += f"{os.pathsep}{folder / 'bin'}"
    (folder / "bin").mkdir()
    for program in ("nvcc", "ninja"):
        (folder / "bin" / program).touch(0o755)

    from vllm.model_executor.models import registry
    from vllm.utils import flashinfer

    registry._run_in_subprocess = lambda inspect: inspect()
    uses_flashinfer = [flashinfer.has_flashinfer.__wrapped__()]
    flashinfer.has_flashinfer.cache_clear()
    keep_kernels_local()
    uses_flashinfer.append(flashinfer.has_flashinfer())
    attention, fuses = [chosen_attention()], [fuses_all_reduce()]
    found = {name: describe(each) for name, each in pickle.loads((folder / "settings.pickle").read_bytes()).items()}
    attention.append(chosen_attention())  # now that the worker's extension has been imported
    fuses.append(fuses_all_reduce())
    found |= {"uses_flashinfer": uses_flashinfer, "attention": attention, "fuses_all_reduce": fuses}
    (folder / "configs.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

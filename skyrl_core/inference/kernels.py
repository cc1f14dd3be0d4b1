"""Keeps a GPU engine from fetching kernels as it starts, and from choosing those that it then lacks."""

import os
from importlib.util import find_spec
from typing import Any


def keep_kernels_local() -> None:
    """Has vLLM do without FlashInfer, unless `vllm download-kernels` has installed its kernels. Call it before vLLM.

    Where it finds a CUDA toolkit, vLLM would ask NVIDIA's server for them, and compile for minutes. It has no switch
    for that, so the toolkit is hidden, and the engine runs as on a machine that has none.
    """
    if find_spec("flashinfer_cubin") is None:
        os.environ["CUDA_HOME"] = "/nonexistent"
        os.environ.setdefault("FLASHINFER_CUBINS_REPOSITORY", "nowhere")  # vLLM would still see whether it answers
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")


def pass_over_missing_kernels() -> None:
    """Keeps vLLM from FlashInfer's attention and all-reduce, if that has no kernels. Call it in the model's process.

    For these, vLLM asks only whether the package imports, and would then fail to compile them.
    """
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    if current_platform.is_cuda() and not has_flashinfer():
        _pass_over_attention()
        _pass_over_fused_all_reduce()


def _pass_over_attention() -> None:
    """It is vLLM's first choice on Blackwell, and for an FP8 cache on Ampere."""
    from vllm.platforms import cuda
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

    preferred = cuda._get_backend_priorities

    def without_flashinfer(*arguments: Any, **keywords: Any) -> list[Any]:
        return [backend for backend in preferred(*arguments, **keywords) if "FLASHINFER" not in backend.name]

    cuda._get_backend_priorities = without_flashinfer
    for prefill in (MLAPrefillBackendEnum.FLASHINFER, MLAPrefillBackendEnum.TRTLLM_RAGGED):
        prefill.get_class().is_available = staticmethod(lambda: False)


def _pass_over_fused_all_reduce() -> None:
    """Qwen3.5 calls it under tensor parallelism, on every GPU for which this table has a size."""
    from vllm.config.compilation import FI_ALLREDUCE_FUSION_MAX_SIZE_MB

    FI_ALLREDUCE_FUSION_MAX_SIZE_MB.clear()

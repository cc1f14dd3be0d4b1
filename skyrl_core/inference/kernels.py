"""Keeps a GPU engine from fetching kernels as it starts."""

import os
from importlib.util import find_spec


def keep_kernels_local() -> None:
    """Has vLLM do without FlashInfer, unless `vllm download-kernels` has installed its kernels. Call it before vLLM.

    Where it finds a CUDA toolkit, vLLM would ask NVIDIA's server for them, and compile for minutes. It has no switch
    for that, so the toolkit is hidden, and the engine runs as on a machine that has none.
    """
    if find_spec("flashinfer_cubin") is None:
        os.environ["CUDA_HOME"] = os.devnull
        os.environ.setdefault("FLASHINFER_CUBINS_REPOSITORY", "nowhere")  # vLLM would still see whether it answers

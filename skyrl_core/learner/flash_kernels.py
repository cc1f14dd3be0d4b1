"""FlashAttention 4 and 3, which torch can put in the place of its own flash kernel, that of FlashAttention 2."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

BUILT_IN = "flash2"


class FlashKernel(NamedTuple):
    """One package's copy of a newer kernel."""

    version: int
    module: str
    capabilities: tuple[int, ...]
    """The major compute capabilities on which torch uses it."""

    @property
    def name(self) -> str:
        """The kernel's name in the settings."""
        return f"flash{self.version}"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes it the flash kernel of the whole process."""
        adapter = import_module(f"torch.nn.attention._fa{self.version}")
        try:
            handle = getattr(adapter, f"register_flash_attention_fa{self.version}")(self.module)
        finally:
            restore_cudnn_attention()
        try:
            yield
        finally:
            handle.remove()


_KERNELS = (
    FlashKernel(4, "flash_attn.cute.interface", (9, 10)),
    FlashKernel(4, "vllm.vllm_flash_attn.cute.interface", (9, 10)),
    FlashKernel(3, "flash_attn_interface", (9,)),
)


def newer_kernels(wanted: str) -> list[FlashKernel]:
    """Returns the kernels to try for a setting, best first. They need not be present."""
    return [kernel for kernel in _KERNELS if wanted in ("auto", kernel.name)]


def is_present(kernel: FlashKernel, device: str) -> bool:
    """Says whether the kernel is installed, and made for this device."""
    if device != "cuda" or torch.cuda.get_device_capability()[0] not in kernel.capabilities:
        return False
    package, _, rest = kernel.module.partition(".")
    spec = find_spec(package)  # for a dotted name it would import the package
    if spec is None or not rest:
        return spec is not None
    file = f"{rest.replace('.', '/')}.py"
    return any(Path(folder, file).exists() for folder in spec.submodule_search_locations or ())


def restore_cudnn_attention() -> None:
    """Follows an import of vLLM, which turns cuDNN's attention off in the whole process. Padded rows use it."""
    torch.backends.cuda.enable_cudnn_sdp(True)

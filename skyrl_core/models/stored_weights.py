"""Reads the tensors of a checkpoint's folder by their names in its files, and widens those that are quantised."""

import json
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

WIDENED_FORMATS = ("mxfp4", "fp8")
"""The values of `quant_method` whose weights are read as bfloat16."""
_BLOCKS = "_blocks"
_BLOCK_SCALES = "_scales"
_FP8_SCALES = "_scale_inv"
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would load, which prefers safetensors. Raises `ValueError` without any."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        if (folder / name).exists():
            return [folder / name]
        if index.exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise ValueError("it has no weights: neither model.safetensors nor pytorch_model.bin, nor an index of their shards")


def quantization_of(folder: Path) -> dict[str, Any]:
    """Returns the `quantization_config` of the folder's config.json, which is empty if the weights are plain."""
    config = json.loads((folder / "config.json").read_bytes())
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


class StoredWeights(Mapping[str, Tensor]):
    """A checkpoint's tensors. The files are memory-mapped, so all processes of a node share one copy.

    A quantised weight appears as one bfloat16 tensor under its plain name, and is widened each time that it is read.
    """

    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, Tensor] = {}
        for path in weight_files(folder):
            self._stored |= _mapped(path)
        quantization = quantization_of(folder)
        self._format = quantization.get("quant_method")
        self._fp8_block = quantization.get("weight_block_size")
        self._names = dict.fromkeys(self._stored)
        if self._format in WIDENED_FORMATS:
            scales = (_BLOCK_SCALES, _FP8_SCALES, ".activation_scale")
            self._names = dict.fromkeys(name.removesuffix(_BLOCKS) for name in self._names if not name.endswith(scales))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored
        if name + _BLOCKS in stored:
            return _widen_mxfp4(stored[name + _BLOCKS], stored[name + _BLOCK_SCALES])
        if name + _FP8_SCALES in stored:
            return _widen_fp8(stored[name], stored[name + _FP8_SCALES], self._fp8_block)
        return stored[name]

    def shape(self, name: str) -> torch.Size:
        """Returns a tensor's shape without reading it."""
        if name + _BLOCKS not in self._stored:
            return self._stored[name].shape
        experts, outputs, blocks, size = self._stored[name + _BLOCKS].shape
        return torch.Size([experts, 2 * blocks * size, outputs])

    def blank(self, name: str) -> Tensor:
        """Returns a tensor's shape and dtype as a tensor without values, and does not read it."""
        is_widened = name + _BLOCKS in self._stored or name + _FP8_SCALES in self._stored
        dtype = torch.bfloat16 if is_widened else self._stored[name].dtype
        return torch.empty(self.shape(name), dtype=dtype, device="meta")

    def unscaled(self) -> list[str]:
        """Returns the names of 8-bit floats whose scales are missing, or are stored in a way that is not read."""
        narrow = (name for name, tensor in self._stored.items() if tensor.is_floating_point() and tensor.itemsize == 1)
        return [name for name in narrow if name in self._names and name + _FP8_SCALES not in self._stored]


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        content = None
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ValueError(
            f"{path.name} is cut short, is older than torch 1.6, or holds more than tensors. If you trust it, convert "
            "it to safetensors with transformers' save_pretrained"
        )
    return content


def _widen_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Turns `[experts, outputs, blocks, 16]` bytes into `[experts, inputs, outputs]`, exactly.

    A byte holds two 4-bit floats, the lower one first. A block's scale is a power of two, whose exponent has a bias.
    """
    values = torch.tensor([*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES)])
    experts = []
    for packed, exponents in zip(blocks, scales, strict=True):  # one at a time, since indices are wide
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()
        scaled = values[codes] * torch.exp2(exponents.float() - 127)[..., None]
        experts.append(scaled.flatten(1).T.bfloat16())
    return torch.stack(experts)


def _widen_fp8(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Multiplies a matrix with its one scale, or with one for each block. The last blocks may be cut short."""
    scales = scales.float()
    if block:
        rows, columns = weight.shape
        scales = scales.repeat_interleave(block[0], dim=0)[:rows].repeat_interleave(block[1], dim=1)[:, :columns]
    return (weight.float() * scales).bfloat16()

"""Writes a model's safetensors files a tensor at a time. The library's own writer needs a whole file in memory."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

_CHUNK_BYTES = 2**26
_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class SafetensorsWriter:
    """Writes the headers of files, and then takes their tensors in any order."""

    def __init__(self, folder: Path, planned: Mapping[str, Tensor], files: Mapping[str, list[str]]) -> None:
        """`planned` gives the shapes and dtypes, on any device. `files` are all of `fill_files`, or some of them."""
        self._planned = planned
        self._places: dict[str, tuple[Path, int]] = {}  # the file and the offset of each tensor not yet written
        for file, names in files.items():
            self._write_header(folder / file, names)

    @property
    def is_complete(self) -> bool:
        """Whether every tensor of its files has been written."""
        return not self._places

    def write(self, name: str, tensor: Tensor) -> None:
        """Writes one of the planned tensors. From a GPU, only a chunk at a time is copied to the host."""
        planned = self._planned[name]
        assert (tensor.shape, tensor.dtype) == (planned.shape, planned.dtype), name
        path, offset = self._places.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
                file.write(chunk.cpu().numpy().data)

    def _write_header(self, path: Path, names: list[str]) -> None:
        entries: dict[str, dict] = {}
        end = 0
        # The widest dtypes come first, so that every tensor is aligned when the file is mapped.
        for name in sorted(names, key=lambda name: (-self._planned[name].itemsize, name)):
            tensor = self._planned[name]
            offsets = [end, end + tensor.nbytes]
            entries[name] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
            end += tensor.nbytes
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        start = path.write_bytes(len(header).to_bytes(8, "little") + header)
        self._places |= {name: (path, start + entry["data_offsets"][0]) for name, entry in entries.items()}


def fill_files(planned: Mapping[str, Tensor], max_file_bytes: int) -> dict[str, list[str]]:
    """Returns the tensors of each file, which is named as in transformers. Only a single tensor makes a file larger."""
    files: list[list[str]] = []
    room = -1
    for name, tensor in planned.items():
        if tensor.nbytes > room:
            files.append([])
            room = max_file_bytes
        files[-1].append(name)
        room -= tensor.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": names for number, names in enumerate(files, 1)}


def write_index(folder: Path, planned: Mapping[str, Tensor], files: Mapping[str, list[str]]) -> None:
    """Writes down which file has each tensor, if there are several files."""
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in planned.values())},
            "weight_map": {name: file for file, names in files.items() for name in names},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

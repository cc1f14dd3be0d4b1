"""Writes the policy in Hugging Face's format, one weight at a time, so that no process holds the whole model."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from skyrl_core.learner.checkpoint_form import in_checkpoint_form, stored_groups
from skyrl_core.learner.lora import LoraSettings, adapter_of, base_name, is_adapter, merge_adapter
from skyrl_core.learner.safetensors_writer import SafetensorsWriter, fill_files, write_index
from skyrl_core.learner.sharding import class_name
from skyrl_core.memory.rank import EXPORT_FILE_BYTES
from skyrl_core.models.stored_weights import StoredWeights

# What a multimodal model needs to read images, video and sound.
_PROCESSOR_FILES = "*processor_config.json"

Read = Callable[[str, Tensor, torch.dtype], Tensor]
"""Returns, in a dtype, the whole values of one of the model's tensors, which it is given with its name."""


def gathered(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the unsharded tensors in rank 0's host memory, and an empty dict on other ranks. It is a collective."""
    on_host = {}
    for name, weight in weights.items():
        full = _gather(name, weight, weight.dtype)
        if dist.get_rank() == 0:
            on_host[name] = full.cpu()
    return on_host


def export_model(model: Any, lora: LoraSettings | None, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Has rank 0 write a sharded model, as `ModelExport` does. It is a collective."""
    export = ModelExport(model, lora, dtype, _gather)
    try:
        if dist.get_rank() == 0:
            export.write(folder)
    finally:  # if rank 0 cannot write, the others must not be left waiting for it
        export.skip_rest()


class BackgroundExport:
    """An export for which training waits only until the ranks have copied it. They take its files in turn."""

    def __init__(self, model: Any, lora: LoraSettings | None, folder: Path, dtype: torch.dtype, report: Path) -> None:
        """Copies this rank's share to host memory, which is a collective. `report` appears once that is written.

        The configs are in the folder on return, so that the caller can amend them.
        """
        self._error: Exception | None = None
        export = ModelExport(model, lora, dtype, _gather)
        write = export.copy_share(dist.get_rank(), dist.get_world_size())
        if dist.get_rank() == 0:
            export.write_configs(folder)
        threading.Thread(target=self._write, args=(write, folder, report), daemon=True).start()

    def check(self) -> None:
        """Raises if the writing has failed."""
        if self._error:
            raise RuntimeError(f"an export cannot be written, as with a full disk or quota: {self._error}")

    def _write(self, write: Callable[[Path], None], folder: Path, report: Path) -> None:
        try:
            write(folder)
            report.touch()
        except Exception as error:
            self._error = error.with_traceback(None)  # its frames hold the copy


class ModelExport:
    """One pass over a model's weights, which writes them under the names of its first checkpoint.

    Any adapter is merged in. That checkpoint's other tensors, such as a vision tower's, are written as they were, and
    buffers keep their dtype: rounding a router's bias would change the routes.
    """

    def __init__(self, model: Any, lora: LoraSettings | None, dtype: torch.dtype, read: Read) -> None:
        self._model = model
        self._lora = lora
        self._dtype = dtype
        self._read = read
        self._groups = _groups_with_adapters(model)
        self._unread = iter(self._groups)

    def write(self, folder: Path) -> None:
        """Writes the weights and the configs into the folder."""
        folder.mkdir(parents=True, exist_ok=True)
        planned = self._plan()
        files = fill_files(planned, EXPORT_FILE_BYTES)
        writer = SafetensorsWriter(folder, planned, files)
        for group in self._unread:
            self._write_group(writer, group)
        for name in self._model.origin.unused:
            writer.write(name, self._stored[name])
        assert writer.is_complete
        write_index(folder, planned, files)
        self.write_configs(folder)

    def copy_share(self, rank: int, ranks: int) -> Callable[[Path], None]:
        """Copies the weights of one rank's files to host memory, and returns a function that writes those files."""
        planned = self._plan()
        files = fill_files(planned, EXPORT_FILE_BYTES)
        own_files = dict(list(files.items())[rank::ranks])
        own_names = {name for names in own_files.values() for name in names}
        copies = {
            name: tensor.to("cpu", copy=True)
            for group in self._unread
            for name, tensor in self._converted(group, self._read).items()
            if name in own_names
        }

        def write(folder: Path) -> None:
            writer = SafetensorsWriter(folder, planned, own_files)
            while copies:
                writer.write(*copies.popitem())
            for name in own_names.intersection(self._model.origin.unused):
                writer.write(name, self._stored[name])
            assert writer.is_complete
            if rank == 0:
                write_index(folder, planned, files)

        return write

    def write_configs(self, folder: Path) -> None:
        """Writes the files that describe the model."""
        config = deepcopy(self._model.config)
        config.architectures = [class_name(self._model)]
        config.dtype = self._dtype
        config.get_text_config().dtype = self._dtype
        config.save_pretrained(folder)
        self._model.generation_config.save_pretrained(folder)
        for path in self._model.origin.folder.glob(_PROCESSOR_FILES):
            shutil.copyfile(path, folder / path.name)

    def skip_rest(self) -> None:
        """Reads the weights that `write` has not read, and drops them."""
        for group in self._unread:
            self._whole(group, self._read)

    @cached_property
    def _stored(self) -> StoredWeights:
        return StoredWeights(self._model.origin.folder)

    def _plan(self) -> dict[str, Tensor]:
        """Returns every tensor of the export, without its values."""
        planned: dict[str, Tensor] = {}
        for group in self._groups:
            planned |= self._converted(group, _read_shape)
        return planned | {name: self._stored.blank(name) for name in self._model.origin.unused}

    def _write_group(self, writer: SafetensorsWriter, group: Mapping[str, Tensor]) -> None:
        for name, tensor in self._converted(group, self._read).items():
            writer.write(name, tensor)

    def _whole(self, group: Mapping[str, Tensor], read: Read) -> dict[str, Tensor]:
        dtype = torch.float32 if any(map(is_adapter, group)) else self._dtype  # a sum is rounded only once
        return {
            name: read(name, each, dtype if isinstance(each, Parameter) else each.dtype) for name, each in group.items()
        }

    def _converted(self, group: Mapping[str, Tensor], read: Read) -> dict[str, Tensor]:
        whole = self._whole(group, read)
        if self._lora and any(map(is_adapter, group)):
            buffers = {name: whole.pop(name) for name, each in group.items() if not isinstance(each, Parameter)}
            whole = {name: each.to(self._dtype) for name, each in merge_adapter(whole, self._lora).items()} | buffers
        elif self._lora:
            whole = {base_name(name): each for name, each in whole.items()}
        return in_checkpoint_form(self._model, whole)


def _groups_with_adapters(model: Any) -> list[dict[str, Tensor]]:
    """Returns `stored_groups`, with each adapter's weights in the group of the layer that they adapt."""
    weights = dict(model.named_parameters())

    def with_adapters(group: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in group.items():
            if not is_adapter(name):
                yield name, tensor
                yield from ((part, weights[part]) for part in adapter_of(name))

    return [group for each in stored_groups(model) if (group := dict(with_adapters(each)))]


def _gather(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    rounded: Any = tensor.detach().to(dtype)  # before gathering, to move fewer bytes
    if isinstance(rounded, DTensor):
        on_device: Any = rounded.to(rounded.device_mesh.device_type)  # it may have been offloaded
        return on_device.full_tensor()
    return rounded


def _read_shape(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device="meta")

"""Finds where vLLM's loaders put each tensor of a sync, by running them on tensors that hold no data.

The loaders rename, stack, transpose and split by rules that differ for each model. Watching them needs none of those.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload.direct import loadable_tensors
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from skyrl_core.weight_sync.placement import Placement, SentTensor, View

logger = logging.getLogger(__name__)

_aten = torch.ops.aten
_PADDING = (_aten.fill_.Scalar, _aten.zero_.default)
_DUPLICATING = (_aten.clone.default, _aten._to_copy.default)
_UNQUANTISED = (torch.float32, torch.bfloat16, torch.float16)


def find_placements(model: Any, sent: Sequence[SentTensor]) -> dict[str, Placement | None]:
    """Returns the placement of each of the model's weights, or None for one that is no plain copy of what is sent."""
    held = dict(loadable_tensors(model))
    empty = empty_tensors(sent)
    recorder = _CopyRecorder(empty, held)
    unread = deque(empty.items())

    def read() -> Iterator[tuple[str, Tensor]]:
        while unread:
            yield unread.popleft()

    while remaining := len(unread):
        try:
            with torch.no_grad(), recorder:
                model.load_weights(read())
        except Exception as error:  # a loader needs values, or a kernel has reshaped its tensor since it was loaded
            logger.info("A tensor is left out of the bitwise check: %r", error)
            if len(unread) == remaining:
                break
    weights = {name for name, _ in model.named_parameters()} | recorder.sources.keys()
    return {name: _placement(model, name, tensor, recorder) for name, tensor in held.items() if name in weights}


def empty_tensors(sent: Sequence[SentTensor]) -> dict[str, Tensor]:
    """Returns the tensors of a sync on the meta device."""
    return {
        each["name"]: torch.empty(each["shape"], dtype=getattr(torch, each["dtype"]), device="meta") for each in sent
    }


def _placement(model: Any, name: str, tensor: Tensor, recorder: "_CopyRecorder") -> Placement | None:
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    built_parameters, _ = get_layerwise_info(module).restore_metadata
    as_built = built_parameters.get(attribute, tensor)
    is_converted = (as_built.shape, as_built.dtype) != (tensor.shape, tensor.dtype) or tensor.dtype not in _UNQUANTISED
    if is_converted or name in recorder.computed or name not in recorder.sources:
        return None
    sources = recorder.sources[name]
    targets = recorder.targets[name]
    # A GPU's kernels shuffle each expert's weights once they are loaded.
    is_ordered = not isinstance(module, RoutedExperts)
    if not is_ordered:
        if sum(torch.Size(target["shape"]).numel() for target in targets) != tensor.numel():
            return None
        sources, targets = _by_expert(name, tensor, sources, targets)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Placement(sources=sources, targets=targets, dtype=dtype, is_ordered=is_ordered)


def _by_expert(name: str, tensor: Tensor, sources: list[View], targets: list[View]) -> tuple[list[View], list[View]]:
    """Returns the sources in the order of their experts, and a target for each expert. Kernels keep that order."""
    step = tensor.stride(0)
    parts: list[list[View]] = [[] for _ in tensor]
    for source, target in zip(sources, targets, strict=True):
        first = target["offset"] // step
        if target["stride"][:1] == [step] and source["shape"][:1] == target["shape"][:1]:  # a copy into several experts
            for index in range(target["shape"][0]):
                parts[first + index].append(_row(source, index))
        else:
            parts[first].append(source)
    whole = _view(name, tensor, whole=tensor)
    if any(sum(math.prod(part["shape"]) for part in own) != tensor[0].numel() for own in parts):
        return sources, [whole]
    return [part for own in parts for part in own], [_row(whole, index) for index in range(len(tensor))]


def _row(view: View, index: int) -> View:
    offset = view["offset"] + index * view["stride"][0]
    return View(tensor=view["tensor"], offset=offset, shape=view["shape"][1:], stride=view["stride"][1:])


def _storage(tensor: Tensor) -> int:
    """Identifies a tensor's storage, which its views share. A meta tensor has no address."""
    return tensor.untyped_storage()._cdata


def _view(name: str, part: Tensor, whole: Tensor) -> View:
    offset = int(part.storage_offset() - whole.storage_offset())
    return View(tensor=name, offset=offset, shape=list(part.shape), stride=list(part.stride()))


class _CopyRecorder(TorchDispatchMode):
    """Notes each copy from a sent tensor into one of the model's, and lets nothing be written."""

    def __init__(self, sent: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._sent = {_storage(tensor): (name, tensor) for name, tensor in sent.items()}
        self._held = {_storage(tensor): (name, tensor) for name, tensor in held.items()}
        self.sources: dict[str, list[View]] = defaultdict(list)
        self.targets: dict[str, list[View]] = defaultdict(list)
        self.computed: set[str] = set()
        """The model's tensors that get anything but copies and padding."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            written = kwargs["out"] if "out" in kwargs else args[0]
            self._note_write(func, written, args)
            return written
        if func in _DUPLICATING:
            return self._duplicate(func, args[0], kwargs)
        return func(*args, **kwargs)

    def _duplicate(self, func: Any, original: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Lets a view stand for an exact copy of a sent tensor, so that its elements' origin stays known."""
        if _storage(original) in self._sent and kwargs.get("dtype", original.dtype) == original.dtype:
            return _aten.alias(original)
        return func(original, **kwargs)

    def _note_write(self, func: Any, written: Tensor, args: Sequence[Any]) -> None:
        self._sent.pop(_storage(written), None)  # from here on it differs from what was sent
        if _storage(written) not in self._held or func in _PADDING:
            return
        name, whole = self._held[_storage(written)]
        if func is _aten.copy_.default and _storage(args[1]) in self._sent and args[1].numel() == written.numel():
            source_name, source = self._sent[_storage(args[1])]
            self.sources[name].append(_view(source_name, args[1], source))
            self.targets[name].append(_view(name, written, whole))
        else:
            self.computed.add(name)

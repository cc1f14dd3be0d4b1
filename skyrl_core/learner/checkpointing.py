"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass.

The selective kind also keeps what the attention kernel gave, which is most of a long row's work. torch's own selective
checkpointing watches every operation of the layer, and torch would not run the compiled parts under that watch.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, noop_context_fn

_ATTENTION_KERNELS = ("torch_attn::_varlen_attn", "aten::_scaled_dot_product_")


class _KeptOutputs(TorchDispatchMode):
    """Keeps the attention kernels' outputs in a layer's first run, and returns them in its second."""

    def __init__(self) -> None:
        super().__init__()
        self._outputs: list[tuple[Any, ...]] = []
        self._calls = 0

    @contextmanager
    def one_run(self) -> Iterator[None]:
        """Surrounds a run of the layer."""
        self._calls = 0
        token = _of_this_layer.set(self)
        try:
            yield
        finally:
            _of_this_layer.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.name().startswith(_ATTENTION_KERNELS):
            return func(*args, **(kwargs or {}))
        self._calls += 1
        if self._calls <= len(self._outputs):
            return _detached(self._outputs[self._calls - 1])
        outputs = func(*args, **(kwargs or {}))
        self._outputs.append(_detached(outputs))
        return outputs


_of_this_layer: ContextVar[_KeptOutputs | None] = ContextVar("kept_outputs", default=None)


def _detached(outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.detach() if isinstance(each, Tensor) else each for each in outputs)


def keeping_attention() -> AbstractContextManager[Any]:
    """Returns the context in which attention's kernels run only once, if the layer's checkpoint is selective."""
    return _of_this_layer.get() or nullcontext()


def checkpointed(work: Callable[..., Any], *args: Any, selective: bool = False) -> Any:
    """Returns `work(*args)`, and runs it again in the backward pass. It must draw no random numbers."""

    def both_runs() -> tuple[Any, Any]:
        kept = _KeptOutputs()
        return kept.one_run(), kept.one_run()

    contexts = both_runs if selective else noop_context_fn
    return checkpoint(work, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


class Checkpointing:
    """Checkpoints a model's layers. FSDP's hooks stay outside, so they run only once."""

    def __init__(self, layers: Iterable[Any]) -> None:
        self.is_selective = False
        for layer in layers:
            layer.forward = partial(self._run, layer.forward)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpointed(partial(forward, **kwargs), *args, selective=self.is_selective)

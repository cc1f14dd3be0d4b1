"""The records that say where the tensors of a sync lie in an engine. They are plain dicts, since servers speak JSON."""

from typing import TypedDict


class SentTensor(TypedDict):
    """A tensor of a sync, as the model's checkpoint has it."""

    name: str
    dtype: str
    shape: list[int]


class View(TypedDict):
    """Some elements of a named tensor, in the terms of `Tensor.as_strided`."""

    tensor: str
    offset: int
    shape: list[int]
    stride: list[int]


class Placement(TypedDict):
    """What one process of an engine holds in one of its tensors."""

    sources: list[View]
    """The parts of sent tensors."""
    targets: list[View]
    """The parts of the engine's tensor that hold them."""
    dtype: str
    is_ordered: bool
    """Whether each target holds its source's elements in their order.

    Otherwise each target is an expert, or all of them, and holds as many of the next sources' elements in any order.
    """

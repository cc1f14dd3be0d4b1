"""Compares the flash kernel in use with torch's plain attention, on the run's own GPU and at the model's sizes.

The comparison of engine and learner sees only logprobs. A wrong gradient, as of attention sinks, would go unnoticed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from skyrl_core.learner import attention
from skyrl_core.learner.agreement import disagreement
from skyrl_core.learner.checkpointing import checkpointed, keeping_attention
from skyrl_core.models.architecture import AttentionShape, attention_shapes

# A root with two children, one of which has a child, and a sequence of its own.
_TREE = [(), (0,), (0,), (0, 1), ()]
# Each row's lengths and ancestors. Newer kernels have variants for rows of one block, and an idle rank runs one token.
_ROWS: list[tuple[list[int], list[tuple[int, ...]]]] = [
    ([140, 25, 1, 130, 20], _TREE),
    ([9, 5, 1, 8, 3], _TREE),
    ([1], [()]),
]
_WINDOW = 13


def flash_problem(model: Any, device: str, *, selective: bool = False) -> str | None:
    """Says how the kernel's results or gradients differ, if they do. With `selective`, it runs in such a checkpoint."""
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    shapes = dict.fromkeys(attention_shapes(model.config.get_text_config()))
    return next(filter(None, (_problem(shape, has_sinks, device, selective) for shape in shapes)), None)


def _problem(shape: AttentionShape, has_sinks: bool, device: str, selective: bool) -> str | None:
    rows = (attention.Segments(*row, torch.device(device), None) for row in _ROWS)
    return next(filter(None, (_problem_in(segments, shape, has_sinks, device, selective) for segments in rows)), None)


def _problem_in(
    segments: attention.Segments, shape: AttentionShape, has_sinks: bool, device: str, selective: bool
) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def drawn(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, torch.bfloat16)

    tokens = sum(segments.lengths)
    inputs = [drawn(1, heads, tokens, shape.head_size) for heads in (shape.heads, shape.key_heads, shape.key_heads)]
    has_flash = attention.has_flash_kernel(inputs[0], inputs[2])
    if not (has_flash or selective):
        return None
    if has_sinks:
        inputs.append(drawn(shape.heads) + 3)  # a sink then takes a fair part of the weight
    output_gradient = drawn(1, tokens, shape.heads, shape.head_size)
    window = _WINDOW if shape.window else None

    def results(attend: Any, dtype: torch.dtype, in_checkpoint: bool) -> list[Tensor]:
        def run(*leaves: Tensor) -> Tensor:
            with keeping_attention():
                return attend(*leaves[:3], segments, shape.head_size**-0.5, window, *leaves[3:])

        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = checkpointed(run, *leaves, selective=True) if in_checkpoint else run(*leaves)
        return [output, *torch.autograd.grad(output, leaves, output_gradient.to(dtype))]

    attend = attention.flash_attention if has_flash else attention.attention_by_segment
    expected = results(attention.attention_by_segment, torch.float32, in_checkpoint=False)
    # A lone token's query and key have no gradient, so their error is not relative.
    return disagreement(partial(results, attend, torch.bfloat16, selective), expected, min_norm=1.0)

"""`linear` through oneDNN where that applies. torch's default, MKL, is half as fast on AMD's processors."""

import platform
from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
# With this many rows it is quicker to have oneDNN rearrange the inputs than the weight.
_FEW_ROWS = range(16, 129)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, in fp32 throughout."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), needed, gradient = context.saved_tensors, context.needs_input_grad, gradient.contiguous()
        return (
            _product(gradient, weight.T) if needed[0] else None,
            _product(gradient.T, rows.T) if needed[1] else None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_HAS_ONEDNN and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if torch.is_grad_enabled():
        output = _Linear.apply(rows, weight)
    else:
        output = _product(weight, rows).T.contiguous() if len(rows) in _FEW_ROWS else _product(rows, weight)
    output = output.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias


def use_in(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = lambda inputs, layer=layer: linear(inputs, layer.weight, layer.bias)  # type: ignore[method-assign, misc]

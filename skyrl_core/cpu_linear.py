"""`linear` through oneDNN where that applies. torch's default, MKL, is half as fast on AMD's processors."""

import platform
from typing import Any

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right.T`, in fp32 throughout."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Linear(torch.autograd.Function):
    """The product of `[rows, inputs]` and a `[outputs, inputs]` weight, with both gradients through oneDNN too."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        rows_need_grad, weight_needs_grad = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _product(gradient, weight.T) if rows_need_grad else None,
            _product(gradient.T, rows.T) if weight_needs_grad else None,
        )


def uses_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether `linear` multiplies these through oneDNN, as it does for fp32 on an x86 CPU."""
    return _HAS_ONEDNN and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel() > 0


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `torch.nn.functional.linear`, through oneDNN where that applies."""
    if not uses_onednn(inputs, weight):
        return torch.nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    output = _Linear.apply(rows, weight) if torch.is_grad_enabled() else _product(rows, weight)
    output = output.view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias


def use_in(model: torch.nn.Module) -> None:
    """Makes every plain `Linear` layer of the model use `linear`."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.forward = lambda inputs, layer=layer: linear(inputs, layer.weight, layer.bias)  # type: ignore[method-assign, misc]

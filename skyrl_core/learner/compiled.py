"""Compiles the parts of a model's layers whose time goes into moving memory: norms, RoPE, MLPs and experts' gates.

Each is a function of its tokens alone. Attention, routing and every collective stay outside the graphs, so no graph
depends on a row's structure. A part is compiled only at start-up, for any number of tokens, and is compared with the
plain one at once. Inputs that none of those graphs fits run plainly, so nothing is ever compiled during training.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn import Linear, Module

from skyrl_core.learner.agreement import describe, disagreement
from skyrl_core.learner.checkpointing import checkpointed
from skyrl_core.learner.sharding import class_name, transformer_layers

_NORMS = ("RMSNorm", "RMSNormGated", "LayerNorm")
_ROPE_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave")
_DYNAMO_SETTINGS = {
    "recompile_limit": 64,  # one class of norm needs a graph for each width, with and without a gradient
    "skip_fsdp_guards": False,  # or a graph would keep the scale that an adapter had when it was compiled
}
_INDUCTOR_SETTINGS: dict[str, Any] = {
    "triton.mix_order_reduction": False,  # with it, a norm's graph holds only above or below some number of tokens
    "compile_threads": 1,  # a few kernels do not repay a pool of processes on every rank
}


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_INDUCTOR_SETTINGS)


class CompiledParts:
    """Puts compiled parts into models, until `remove`. No module and no weight changes its name."""

    def __init__(self, models: list[Any]) -> None:
        self.problem: str | None = None
        """How the first part failed that did."""
        self._is_proving = False
        self._proven: set[tuple[Any, ...]] = set()
        self._undo = ExitStack()
        layers = [layer for model in models for layer in transformer_layers(model)]
        for module in dict.fromkeys(module for layer in layers for module in layer.modules()):
            self._install(module)

    def remove(self) -> None:
        """Makes the models plain again."""
        self._undo.close()

    @contextmanager
    def proving(self) -> Iterator[None]:
        """Surrounds a plain pass, in which each kind of part is compiled and compared on its real inputs and weights.

        No collective happens within a part, and its failure only sets `problem`. So the ranks stay in step.
        """
        self._is_proving = True
        try:
            with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
                yield
        finally:
            self._is_proving = False

    def _install(self, module: Module) -> None:
        def replace(name: str, method: Callable[..., Any]) -> None:
            self._undo.enter_context(_replaced(module, name, method))

        kind: Any = type(module)
        if "forward" not in vars(module) and (class_name(module).endswith(_NORMS) or _is_dense_mlp(module)):
            replace("forward", partial(self._run, kind.forward, module))
            for layer in module.modules():
                if type(layer) is Linear:  # on a CPU it has a product of ours, which torch cannot trace
                    self._undo.enter_context(_replaced(layer, "forward", None))
        elif hasattr(kind, "_apply_gate"):
            replace("_apply_gate", partial(self._run, kind._apply_gate, module))
        elif class_name(module).endswith("Attention"):
            source = sys.modules[kind.__module__]
            for name in _ROPE_FUNCTIONS:
                if hasattr(source, name):
                    # It is a global of the family's code, which other models of this process may use too.
                    rope = partial(self._run, getattr(source, name))
                    replace("forward", _replaced(source, name, rope)(module.forward))

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_proving:
            with torch.compiler.set_stance("eager_on_recompile"):
                return _compile(function)(*args, **kwargs)
        kind = (function, torch.is_grad_enabled(), *map(_kind_of, (*args, *kwargs.values())))
        if kind not in self._proven and not self.problem:
            self._proven.add(kind)
            # The layer's checkpoint must not see what the comparison saves for its own backward pass.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                for has_gradient in dict.fromkeys([torch.is_grad_enabled(), False]):
                    self.problem = self.problem or _problem(function, args, kwargs, has_gradient)
        return function(*args, **kwargs)


def _is_dense_mlp(module: Module) -> bool:
    """Says whether the module is an MLP with no experts, no split matrices and no other part in it."""
    if not class_name(module).endswith("MLP") or any(weight.ndim > 2 for weight in module.parameters()):
        return False
    return not any(isinstance(each, FSDPModule) or class_name(each).endswith(_NORMS) for each in module.modules())


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of the object itself for a while. With None, that of its class shows."""

    def put(own: Any) -> None:
        vars(owner).pop(name, None)
        if own is not None:
            vars(owner)[name] = own

    before = vars(owner).get(name)
    put(value)
    try:
        yield
    finally:
        put(before)


def _kind_of(argument: Any) -> Any:
    """Returns what of an argument calls for a graph of its own. torch tells the sizes 0 and 1 from all others."""
    if isinstance(argument, Module):
        return tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in argument.parameters())
    if isinstance(argument, Tensor):
        sizes = *(min(size, 2) for size in argument.shape[:-1]), *argument.shape[-1:]
        return sizes, argument.dtype, argument.requires_grad, argument.is_contiguous()
    return repr(argument)


def _problem(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_gradient: bool) -> str | None:
    """Compiles one part, and compares its outputs and the gradients of its inputs and weights. It sets no `grad`."""

    def as_leaf(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        leaf = argument.detach().requires_grad_(has_gradient and argument.requires_grad)
        for axis in range(leaf.ndim - 1):
            torch._dynamo.maybe_mark_dynamic(leaf, axis)
        return leaf

    args = tuple(map(as_leaf, args))
    kwargs = {name: as_leaf(value) for name, value in kwargs.items()}
    inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    # Experts lend their gate only a few numbers, and under expert parallelism their weights are not plain tensors.
    is_forward = isinstance(args[0], Module) and function is type(args[0]).forward
    weights = list(args[0].parameters()) if is_forward else []
    leaves = [tensor for tensor in (*inputs, *weights) if has_gradient and tensor.requires_grad]

    @torch.set_grad_enabled(has_gradient)
    def results(candidate: Callable[..., Any]) -> list[Tensor]:
        found = checkpointed(partial(candidate, **kwargs), *args) if leaves else candidate(*args, **kwargs)
        outputs = [found] if isinstance(found, Tensor) else list(found)
        if not leaves:
            return outputs
        total = torch.stack([(output * _pattern_like(output)).sum() for output in outputs]).sum()
        return [*outputs, *torch.autograd.grad(total, leaves, materialize_grads=True)]

    try:
        problem = disagreement(lambda: results(_compile(function)), results(function))
    except Exception as failure:  # even the plain part may not run by itself, or not in the memory that is left
        problem = describe(failure)
    return problem and f"in {getattr(function, '__qualname__', function)}, {problem}"


def _pattern_like(tensor: Tensor) -> Tensor:
    """Returns irregular numbers between -1 and 1, without drawing any."""
    return torch.arange(tensor.numel(), dtype=torch.float32, device=tensor.device).sin().view(tensor.shape)

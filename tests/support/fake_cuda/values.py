"""Follows the values of a fake GPU's integers, flags and float64 counters, on which shapes and branches depend.

Each such storage has a twin on the host, on which its operations are repeated. Weights and activations have none.
"""

import math
from weakref import WeakKeyDictionary

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
INVENTED_NUMBER = 2**-20
"""What the host reads of a float. It is positive as a norm or a count, and within every tolerance as an error."""
_MAX_BYTES = 2**26


class Values:
    """The twins of the storages whose values are known."""

    def __init__(self):
        self._twins = WeakKeyDictionary()

    def known(self, tensor):
        """Returns a tensor's values on the host, or None."""
        if not isinstance(tensor, FakeTensor):
            return None if tensor.is_meta else tensor
        twin = self._twins.get(tensor.untyped_storage())
        if twin is None:
            return None
        return torch.empty(0, dtype=tensor.dtype).set_(twin, tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self, tensor):
        """Returns a tensor's values on the host, and invents them if they are not known."""
        values = self.known(tensor)
        if values is not None:
            return values
        return torch.full(tensor.shape, INVENTED_NUMBER if tensor.is_floating_point() else 1, dtype=tensor.dtype)

    def remember(self, tensor, values):
        """Gives a new tensor these values, if it is of a kind that is followed."""
        if _is_followed(tensor):
            storage = tensor.untyped_storage()
            self._twins[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
            self.known(tensor).copy_(values)

    def forget(self, tensor):
        self._twins.pop(tensor.untyped_storage(), None)

    def follow(self, operation, arguments, options, given, made):
        """Repeats on the twins an operation that took the tensors `given` and returned those in `made`."""
        if operation.is_view or operation is aten._unsafe_view.default:
            return
        if operation is aten.topk.default and self.known(arguments[0]) is None:
            self._choose_evenly(made[1], choices=arguments[0].shape[-1])
            return
        written = written_tensors(operation, arguments, options)
        if not any(map(_is_followed, written or made)) or any(self.known(tensor) is None for tensor in given):
            for tensor in written:
                self.forget(tensor)
        else:
            results = self.on_host(operation, arguments, options)
            if not written:
                for tensor, values in zip(made, tensors_in(results), strict=True):
                    self.remember(tensor, values)

    def on_host(self, operation, arguments, options):
        """Runs an operation on the values that `read` gives."""
        arguments, options = tree_map_only(torch.Tensor, self.read, (arguments, options))
        if "device" in options:
            options = options | {"device": torch.device("cpu")}
        if operation is aten.histc.default:  # only CUDA's takes integers
            return operation(arguments[0].double(), *arguments[1:], **options)
        return operation(*arguments, **options)

    def _choose_evenly(self, indices, choices):
        """Invents a router that gives all experts equally many tokens."""
        self.remember(indices, torch.arange(math.prod(indices.shape)).view(indices.shape) % choices)


def tensors_in(nested):
    """Returns the tensors among an operation's arguments or results. It is much faster than torch's `tree_leaves`."""
    if isinstance(nested, torch.Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in tensors_in(each)]
    return []


def written_tensors(operation, arguments, options):
    """Returns the tensors that an operation changes in place."""
    schema = operation._schema
    if not schema.is_mutable:
        return []
    by_name = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    written = [by_name.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return tensors_in(written)


def _is_followed(tensor):
    is_exact = tensor.dtype == torch.float64 or not (tensor.is_floating_point() or tensor.is_complex())
    return is_exact and isinstance(tensor, FakeTensor) and tensor.untyped_storage().nbytes() <= _MAX_BYTES

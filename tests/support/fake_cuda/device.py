"""A GPU whose tensors have no data. The host's tensors stay real, so code takes the branches that it really would."""

from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from transformers.utils import import_utils

from tests.support.fake_cuda import rules
from tests.support.fake_cuda.driver import H100, stand_in_for_driver
from tests.support.fake_cuda.ledger import Collective, Ledger
from tests.support.fake_cuda.values import Values, tensors_in, written_tensors

aten = torch.ops.aten
_GPU = torch.device("cuda", 0)
_HOST = torch.device("cpu")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)
# Offloaded weights and gradients that are larger are fake too, so that a model of any size fits.
_MAX_REAL_FLOATS = 2**18


class FakeDevice(TorchDispatchMode):
    """Runs each operation for real or on fake tensors, checks it, and enters it in the ledger."""

    def __init__(self):
        super().__init__()
        self.gpu = H100
        self.ledger = Ledger()
        self.values = Values()
        self.pinned = WeakSet()
        self.has_gloo = False
        self.gloo_groups = set()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._kernels = torch.library.Library("aten", "IMPL")
        self._kernels.impl("scaled_dot_product_attention", self._attend, "AutogradCUDA")

    @classmethod
    def ignore_compile_internals(cls):
        """Lets `torch.compile` work under this mode, which then sees the operations of the graphs."""
        return True

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if any(kind not in _PLAIN_TYPES for kind in types):
            return NotImplemented  # a DTensor, for one, comes back with its local tensors
        if operation is torch.ops.prim.device.default:
            return arguments[0].device
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # torch is inferring shapes for itself
            return operation(*arguments, **options)
        if operation is aten.is_pinned.default:
            return arguments[0].untyped_storage() in self.pinned
        if operation is aten._pin_memory.default:
            return self._pin(operation, arguments[0].clone())
        if options.get("pin_memory"):
            pageable = self.__torch_dispatch__(operation, types, arguments, options | {"pin_memory": False})
            return self._pin(operation, pageable)
        given = tensors_in((arguments, options))
        if "c10d" in operation.namespace:
            return self._communicate(operation, arguments, options, given)
        target = options.get("device") or _HOST
        if target.type == "cuda" or any(tensor.is_cuda for tensor in given):
            return self._run_on_gpu(operation, arguments, options, given)
        if any(isinstance(tensor, FakeTensor) for tensor in given):
            if rules.shape_depends_on_values(operation, options):
                return self.values.on_host(operation, arguments, options)
            return self._run_fake(operation, arguments, options)
        result = operation(*arguments, **options)
        if operation is aten.empty_like.default and arguments[0].is_meta and result.is_cpu and _is_large(result):
            return self._fake_like(result, _HOST)
        return result

    def _run_on_gpu(self, operation, arguments, options, given):
        if any(tensor.is_cuda for tensor in given):
            rules.check_kernel(operation, arguments, given, self.values, self.gpu)
        name = operation.overloadpacket.__name__
        if not operation.is_view:
            self.ledger.phase.kernels[name] += 1
        if rules.shape_depends_on_values(operation, options):
            self.ledger.wait("sync", name)
            return tree_map_only(torch.Tensor, self._upload, self.values.on_host(operation, arguments, options))
        if rules.syncs_inside(operation, arguments, self.gpu):
            self.ledger.wait("sync", name)
        if operation.overloadpacket in rules.INDEXING:
            if any(index is not None and index.is_cpu and index.ndim for index in arguments[1]):
                self.ledger.wait("copy", name)
            if operation is aten.index.Tensor and rules.masks_of(operation, arguments):
                arguments = (arguments[0], self._without_masks(arguments[1]))
        result = self._run_fake(operation, arguments, options)
        if operation.overloadpacket in rules.COPIES:
            return self._finish_copy(operation, arguments, options, result)
        return result

    def _run_fake(self, operation, arguments, options):
        given = tensors_in((arguments, options))
        fake_arguments, fake_options = arguments, options
        if not all(isinstance(tensor, FakeTensor) for tensor in given):
            fake_arguments, fake_options = tree_map_only(torch.Tensor, self._as_fake, (arguments, options))
        result = self._fakes.dispatch(operation, (), fake_arguments, fake_options)
        made = tensors_in(result)
        for tensor in made:
            if tensor.is_cuda:
                self.ledger.hold(tensor.untyped_storage())
        self.values.follow(operation, arguments, options, given, made)
        written = written_tensors(operation, arguments, options)
        return written[0] if len(written) == len(made) == 1 else result

    def _finish_copy(self, operation, arguments, options, result):
        """Enters a copy between host and GPU, and gives the host real values where they are few."""
        if operation is aten._to_copy.default:
            pairs = [(result, arguments[0])]
        else:
            pairs = list(zip(tensors_in(arguments[0]), tensors_in(arguments[1]), strict=True))
        non_blocking = options.get("non_blocking") or arguments[2:] == (True,)
        for target, source in pairs:
            if target.is_meta or target.is_cuda == source.is_cuda or not source.numel():
                continue
            on_host = source if target.is_cuda else target
            pins_itself = operation is aten._to_copy.default and on_host is target
            # From pageable memory, the driver may wait for the stream whatever torch was told.
            if not (non_blocking and (pins_itself or on_host.untyped_storage() in self.pinned)):
                self.ledger.wait("copy" if target.is_cuda else "sync", "to_gpu" if target.is_cuda else "to_host")
            if on_host is target and not isinstance(target, FakeTensor):
                target.copy_(self.values.read(source))
        if operation is aten._to_copy.default and result.is_cpu and not _is_large(result):
            return self.values.read(result).clone()
        return result

    def _communicate(self, operation, arguments, options, given):
        """Runs a collective as if the other ranks added nothing to a sum, and sent what this one sends."""
        name = operation.overloadpacket.__name__
        if name == "wait_tensor" and isinstance(arguments[0], FakeTensor):
            return arguments[0]
        if group := _group_of(arguments):
            if group.group_name not in self.gloo_groups:
                rules.check_nccl(operation, given, self.has_gloo or name == "barrier")
            elif any(tensor.is_cuda for tensor in given):
                self.ledger.wait("sync", name)
            largest = max(given, key=lambda tensor: tensor.nbytes)
            dtype = str(largest.dtype).removeprefix("torch.")
            collective = Collective(name.strip("_"), group.size(), dtype, largest.nbytes, self.ledger.in_pass)
            self.ledger.phase.collectives.append(collective)
        if name == "_wrap_tensor_autograd" or not any(isinstance(tensor, FakeTensor) for tensor in given):
            return operation(*arguments, **options)
        result = self._fakes.dispatch(operation, (), arguments, options)
        for tensor in tensors_in(result):
            if tensor.is_cuda:
                self.ledger.hold(tensor.untyped_storage())
        if name == "alltoall_base_":
            received, sent = given
            self.values.forget(received)
            if received.shape == sent.shape and (known := self.values.known(sent)) is not None:
                self.values.remember(received, known)
        return result

    def _attend(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        """Picks a fused kernel where a GPU would. For a fake tensor, torch always picks the one with all scores."""
        scale = options.get("scale")
        kernel = rules.attention_kernel(query, key, value, attn_mask, self.gpu)
        if kernel == "flash":
            return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        if kernel == "math":
            return aten._scaled_dot_product_attention_math(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )[0]
        if attn_mask is not None:  # torch copies a mask to align its rows
            attn_mask = attn_mask.contiguous().expand(*query.shape[:3], key.shape[2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]

    def _without_masks(self, indices):
        plain = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                plain += map(self._upload, self.values.read(index).nonzero().unbind(1))
            else:
                plain.append(index)
        return plain

    def _pin(self, operation, tensor):
        rules.require(tensor.is_cpu, operation, "a tensor on the host to pin")
        self.pinned.add(tensor.untyped_storage())
        return tensor

    def _upload(self, values):
        tensor = self._fake_like(values.contiguous(), _GPU)
        self.ledger.hold(tensor.untyped_storage())
        self.values.remember(tensor, values)
        return tensor

    def _as_fake(self, tensor):
        return tensor if isinstance(tensor, FakeTensor) else self._fake_like(tensor, tensor.device)

    def _fake_like(self, tensor, device):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self._fakes, meta, device)


def _is_large(tensor):
    return tensor.is_floating_point() and tensor.numel() > _MAX_REAL_FLOATS


def _group_of(arguments):
    """Returns a collective's process group, which it takes as an object or by its name."""
    for argument in arguments:
        if isinstance(argument, dist.ProcessGroup):
            return argument
        if isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup":
            return dist.ProcessGroup.unbox(argument)
    if isinstance(arguments[-1], str):
        return dist.distributed_c10d._resolve_process_group(arguments[-1])
    return None


@contextmanager
def fake_gpu(gpu=H100, ranks=1, rank=0, has_gloo=False):
    """Makes this process one rank with a fake GPU, and yields its ledger. The process is then of no other use.

    `has_gloo` says that the default group takes tensors on the host too, which NCCL alone does not.
    """
    device = _installed()
    device.gpu = gpu
    device.has_gloo = has_gloo
    device.ledger = Ledger()
    device.gloo_groups.clear()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        with device:
            yield device.ledger
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()


def current_ledger():
    """Returns the ledger of the innermost `fake_gpu`."""
    return _installed().ledger


@cache
def _installed():
    """Makes the process's one device, and routes to it what torch does without an operation."""
    device = FakeDevice()
    stand_in_for_driver(device)
    resize = torch.UntypedStorage.resize_
    from_data = torch.tensor
    new_group = dist.distributed_c10d.new_group
    swap_real = torch.utils.swap_tensors

    def swap_tensors(*pair):
        return _swap(*pair) if any(isinstance(each, FakeTensor) for each in pair) else swap_real(*pair)

    def resize_storage(storage, size):  # FSDP frees and refills gathered weights in this way
        resize(storage, size)
        device.ledger.resized(storage)
        return storage

    def tensor(*arguments, pin_memory=False, **options):
        made = from_data(*arguments, **options)
        return made.pin_memory() if pin_memory else made

    def new_fake_group(ranks=None, timeout=None, backend=None, *arguments, **options):
        group = new_group(ranks, timeout, "fake", *arguments, **options)
        if backend == "gloo" and isinstance(group, dist.ProcessGroup):
            device.gloo_groups.add(group.group_name)
        return group

    torch.UntypedStorage.resize_ = resize_storage
    torch.tensor = tensor
    torch.utils.swap_tensors = swap_tensors
    dist.new_group = dist.distributed_c10d.new_group = new_fake_group
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)
    FakeTensor.tolist = lambda tensor: _on_host(device, tensor).tolist()
    import_utils.is_fake_tensor = lambda tensor: False  # or transformers would skip the checks in which it syncs
    return device


def _on_host(device, tensor):
    copy = tensor.detach().cpu()
    with _disable_current_modes():
        return device.values.read(copy)


def _set_data(tensor, value):
    """Is `tensor.data = value`, with which FSDP moves a tensor to the GPU. A real tensor may thereby become fake."""
    if not isinstance(tensor, FakeTensor) and not isinstance(value, FakeTensor):
        torch._C.TensorBase.data.__set__(tensor, value)
    elif type(tensor) is type(value):
        torch._C.TensorBase.data.__set__(tensor, value)
        tensor.fake_device = value.device
    else:
        twin = value.detach().requires_grad_(tensor.requires_grad)
        twin._is_param = isinstance(tensor, torch.nn.Parameter)
        _swap(tensor, twin)


def _swap(first, second):
    """Is `swap_tensors` for fake tensors. torch's own refuses them, since their mode has weak references to them."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)

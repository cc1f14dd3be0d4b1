"""What CUDA's kernels demand of their arguments and fake tensors do not, and which of them make the host wait."""

from functools import cache

import torch

from tests.support.fake_cuda.ledger import call_site

aten = torch.ops.aten
COPIES = {aten._to_copy, aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.dot, aten._grouped_mm, aten.convolution}
_WRITES_BY_INDEX = {aten.index_add, aten.index_add_, aten.index_copy_, aten.scatter_add, aten.scatter_add_}
_WRITES_BY_INDEX |= {aten.scatter, aten.scatter_} | (INDEXING - {aten.index})
_OF_ONE_DTYPE = _PRODUCTS | _WRITES_BY_INDEX | {aten.native_layer_norm, aten._scaled_dot_product_flash_attention}
_NOT_IN_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_HALF = (torch.bfloat16, torch.float16)
_MAX_FLASH_HEAD_SIZE = 256


class CudaFault(BaseException):
    """A real GPU would refuse this. It is no `Exception`, so that no fallback of the learner can hide it."""


def require(condition, operation, demand):
    if not condition:
        raise CudaFault(f"{operation.overloadpacket.__name__} needs {demand}, at {call_site()}")


def check_kernel(operation, arguments, given, values, gpu):
    """Raises `CudaFault` unless the GPU would run an operation on the tensors `given`, of which one is its own."""
    packet = operation.overloadpacket
    if packet not in COPIES:
        operands = given
        if packet in INDEXING and arguments[0].is_cuda:  # indices may come from the host
            operands = [each for each in arguments if isinstance(each, torch.Tensor)]
        require(all(each.is_cuda or each.ndim == 0 for each in operands), operation, "all its tensors on the GPU")
    require(_has_cuda_kernel(operation), operation, "a kernel for CUDA")
    if packet in _OF_ONE_DTYPE:
        dtypes = {each.dtype for each in given if each.is_floating_point()}
        require(len(dtypes) <= 1, operation, f"one dtype and not {sorted(map(str, dtypes))}")
    elif packet.__name__ == "_varlen_attn":
        _check_flash(operation, *arguments[:7], values, gpu)
    elif packet.__name__ == "_varlen_attn_backward":
        require(arguments[0].dtype == arguments[1].dtype, operation, "a gradient in the queries' dtype")


def check_nccl(operation, given, has_gloo):
    """Raises `CudaFault` unless NCCL takes these tensors, or gloo does beside it."""
    require(has_gloo or all(each.is_cuda for each in given), operation, "all its tensors on the GPU")
    require(not any(each.dtype in _NOT_IN_NCCL for each in given), operation, "a dtype that NCCL has")
    if operation.namespace == "c10d":  # the functional collectives make a copy where they must
        require(all(each.is_contiguous() for each in given), operation, "contiguous tensors")


@cache
def _has_cuda_kernel(operation):
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(operation.name(), "CUDA")


def _check_flash(operation, query, key, value, query_bounds, key_bounds, max_queries, max_keys, values, gpu):
    require(gpu.capability >= (8, 0), operation, "Ampere or later")
    require(query.dtype == key.dtype == value.dtype and query.dtype in _HALF, operation, "one dtype of 16 bits")
    require(all(each.stride(-1) == 1 for each in (query, key, value)), operation, "contiguous heads")
    _, heads, size = query.shape
    require(key.shape == value.shape and key.shape[2] == size, operation, "one head size")
    require(size % 8 == 0 and size <= _MAX_FLASH_HEAD_SIZE, operation, f"another head size than {size}")
    require(heads % key.shape[1] == 0, operation, "key heads that divide the query heads")
    require(query_bounds.shape == key_bounds.shape, operation, "as many sequences of keys as of queries")
    for bounds, tokens, longest in ((query_bounds, query, max_queries), (key_bounds, key, max_keys)):
        require(bounds.dtype == torch.int32 and bounds.is_contiguous(), operation, "contiguous bounds in int32")
        if (known := values.known(bounds)) is not None:
            require(known[0] == 0 and known[-1] == len(tokens), operation, "bounds from 0 to the number of tokens")
            require(known.diff().max() <= longest, operation, "the length of the longest sequence")


def attention_kernel(query, key, value, mask, gpu):
    """Returns which kernel `scaled_dot_product_attention` would use: `flash`, `efficient` or `math`."""
    size = query.shape[-1]
    is_ampere = gpu.capability >= (8, 0)
    if size % 8 or value.shape[-1] % 8:
        return "math"
    if is_ampere and query.dtype in _HALF and mask is None and value.shape[-1] == size <= _MAX_FLASH_HEAD_SIZE:
        return "flash"
    has_dtype = is_ampere or query.dtype != torch.bfloat16
    return "efficient" if has_dtype and query.shape[1] == key.shape[1] else "math"


def masks_of(operation, arguments):
    """Returns the boolean indices of an indexing operation."""
    if operation.overloadpacket not in INDEXING:
        return []
    return [index for index in arguments[1] if index is not None and index.dtype == torch.bool]


def shape_depends_on_values(operation, options):
    """Says whether the host must read the GPU's results to return from an operation other than indexing."""
    if operation.overloadpacket in INDEXING or options.get("output_size") is not None:
        return False
    return torch.Tag.dynamic_output_shape in operation.tags or torch.Tag.data_dependent_output in operation.tags


def syncs_inside(operation, arguments, gpu):
    """Says whether a kernel whose shapes are known reads from the GPU all the same."""
    packet = operation.overloadpacket
    if packet is aten._grouped_mm:  # other GPUs, and other dtypes, get a loop over the offsets
        return gpu.capability[0] not in (9, 10) or arguments[0].dtype != torch.bfloat16
    if masks := masks_of(operation, arguments):
        fills = packet is not aten.index and len(masks) == 1 and arguments[2].numel() == 1 and arguments[2].is_cpu
        return not fills and any(mask.is_cuda for mask in masks)
    return packet is aten._linalg_check_errors

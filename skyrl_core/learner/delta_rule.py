"""The gated delta rule (Yang et al., 2024), in torch and through flash-linear-attention.

For each token, a head's state `[key_size, value_size]` decays, and what it holds for the token's key moves towards the
token's value. The output is what it then holds for the token's query.
"""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from skyrl_core.learner.transfer import to_device

logger = logging.getLogger(__name__)
_CHUNK = 64
# bfloat16 accounts for about a hundredth.
_KERNEL_TOLERANCE = 0.05


class RuleInputs(NamedTuple):
    """What the rule reads of some tokens. Each tensor begins with `[tokens, heads]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor
    """How far the state moves towards the value, from 0 to 1."""

    def split(self, lengths: list[int]) -> list["RuleInputs"]:
        """Cuts the tokens into consecutive parts."""
        return [RuleInputs(*parts) for parts in zip(*(tensor.split(lengths) for tensor in self), strict=True)]


DeltaRule = Callable[[RuleInputs, list[int], Tensor], tuple[Tensor, Tensor]]
"""Runs consecutive sequences of the given lengths, each from its own of `[sequences, heads, key_size, value_size]`.

It returns `[tokens, heads, value_size]`, and the sequences' final states in fp32.
"""


def torch_rule(inputs: RuleInputs, lengths: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """Is the `DeltaRule` for any device. It computes in fp32."""
    outputs, finals = zip(*map(_one_sequence, inputs.split(lengths), states.unbind()), strict=True)
    return torch.cat(outputs).to(inputs.value.dtype), torch.stack(finals)


def _one_sequence(inputs: RuleInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Solves for all of a chunk's writes at once, so that only the chunks follow each other in a loop."""
    length = len(inputs.query)
    size = min(length, _CHUNK)

    def in_chunks(tensor: Tensor) -> Tensor:
        """Returns `[chunks, heads, size, features]`. A token of zeros, as padding, leaves the state as it is."""
        padded = pad(tensor.float().reshape(*tensor.shape[:2], -1), (0, 0, 0, 0, 0, -length % size))
        return padded.unflatten(0, (-1, size)).transpose(1, 2)

    query, key, value, log_decay, strength = map(in_chunks, inputs)
    query = _unit_length(query) * query.shape[-1] ** -0.5
    key = _unit_length(key)
    since_start = log_decay.cumsum(2)
    is_later = torch.ones(size, size, dtype=torch.bool, device=key.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()  # from column to row

    # A write depends on the earlier ones of its chunk, which is a triangular system, and linearly on the chunk's state.
    overlap = strength * (key @ key.mT) * between
    wanted = strength * torch.cat([value, key * since_start.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    own_writes, state_reads = solved.split([value.shape[-1], key.shape[-1]], dim=-1)
    whole_chunk = since_start[:, :, -1:]
    keys_at_end = (key * (whole_chunk - since_start).exp()).mT

    states = []
    writes = []
    for own, reads, keys, decay in zip(own_writes, state_reads, keys_at_end, whole_chunk.exp(), strict=True):
        states.append(state)
        writes.append(own - reads @ state)
        state = decay * state + keys @ writes[-1]
    output = (query * since_start.exp()) @ torch.stack(states) + (query @ key.mT * between) @ torch.stack(writes)
    return output.transpose(1, 2).flatten(0, 1)[:length], state


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def fla_rule(inputs: RuleInputs, lengths: list[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """Is the `DeltaRule` of flash-linear-attention's kernels, which need a GPU."""
    query, key, value, log_decay, strength = (tensor[None].contiguous() for tensor in inputs)
    kernel = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    host_bounds = torch.tensor([0, *accumulate(lengths)])
    (bounds,) = to_device(query.device, host_bounds)
    # Versions that cannot be given the host's copy read the bounds back from the device.
    options = {"cu_seqlens_cpu": host_bounds} if "cu_seqlens_cpu" in signature(kernel).parameters else {}
    output, finals = kernel(
        query,
        key,
        value,
        g=log_decay,
        beta=strength,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds,
        **options,
    )
    return output[0], finals


@cache
def fastest_rule(device: str, heads: int, key_size: int, value_size: int) -> DeltaRule:
    """Returns flash-linear-attention's rule on a GPU where it is installed and agrees with torch's, else torch's."""
    if device != "cuda":
        return torch_rule
    if not find_spec("fla"):
        logger.warning("Gated delta net runs in plain torch, which is slow. Install flash-linear-attention.")
        return torch_rule
    return checked(fla_rule, device, heads, key_size, value_size)


def checked(rule: DeltaRule, device: str, heads: int, key_size: int, value_size: int) -> DeltaRule:
    """Returns the rule if its results and gradients on this device are `torch_rule`'s, and otherwise that."""
    lengths = [150, 1, 70]
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    tokens = sum(lengths)
    inputs = RuleInputs(
        query=drawn(tokens, heads, key_size).bfloat16(),
        key=drawn(tokens, heads, key_size).bfloat16(),
        value=drawn(tokens, heads, value_size).bfloat16(),
        log_decay=logsigmoid(drawn(tokens, heads) + 4),
        strength=drawn(tokens, heads).sigmoid().bfloat16(),
    )
    states = drawn(len(lengths), heads, key_size, value_size)
    leaves = [tensor.requires_grad_() for tensor in (*inputs, states)]
    output_gradients = [drawn(*inputs.value.shape).bfloat16(), drawn(*states.shape)]

    def results(candidate: DeltaRule) -> list[Tensor]:
        outputs = candidate(inputs, lengths, states)
        return [tensor.float() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, output_gradients))]

    try:
        pairs = zip(results(rule), results(torch_rule), strict=True)
        error = torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max().item()
        problem = None if error < _KERNEL_TOLERANCE else f"its relative error is {error:.2g}"
    except Exception as failure:  # Triton compiles for this GPU only now, and may raise anything
        problem = f"{type(failure).__name__}: {failure}"
    if problem:
        logger.warning("Gated delta net runs in plain torch, since flash-linear-attention fails here: %s", problem)
        return torch_rule
    return rule

"""What a vLLM engine needs on each of its GPUs. It follows vLLM's source, and no trace has checked it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from skyrl_core.memory.shape import Attention, DeltaNet, Layer, ModelShape

# vLLM's sampler holds the logits in fp32, their softmax, and a sorted copy for top-p.
_SAMPLER_BYTES_PER_LOGIT = 14


@dataclass(frozen=True)
class EngineSetup:
    """All that decides an engine's memory."""

    shape: ModelShape
    window: int
    size: int = 1
    """Its tensor-parallel processes."""
    number_bytes: int = 2
    weight_bytes: float = 2
    cached_number_bytes: int = 2
    batched_tokens: int = 8192
    sequences: int = 256
    decode_context_size: int = 1
    adapter_parameters: int = 0
    """The parameters of all the adapters that it holds at once."""


class EngineMemory(NamedTuple):
    """The bytes on one of an engine's GPUs."""

    weights: float
    activations: float
    window: float
    """The KV cache of one whole window, without which vLLM does not start."""


def engine_memory(setup: EngineSetup) -> EngineMemory:
    """Predicts what an engine needs before its cache holds more than one episode."""
    shape = setup.shape
    weights = (shape.parameters * setup.weight_bytes + setup.adapter_parameters * setup.number_bytes) / setup.size
    numbers = max((_numbers_per_token(layer, setup.size) for layer in shape.layers), default=0)
    in_layers = setup.batched_tokens * numbers * setup.number_bytes
    in_sampler = min(setup.sequences, setup.batched_tokens) * shape.vocabulary * _SAMPLER_BYTES_PER_LOGIT
    return EngineMemory(weights, max(in_layers, in_sampler), cache_bytes(setup, setup.window))


def cache_bytes(setup: EngineSetup, tokens: float) -> float:
    """Returns what one sequence of this many tokens takes of each GPU's cache."""
    total = 0.0
    for layer in setup.shape.layers:
        mixer = layer.mixer
        if isinstance(mixer, DeltaNet):
            total += 4 * mixer.value_heads * mixer.key_size * mixer.value_size / setup.size
        elif mixer.has_own_keys:
            held = min(tokens, mixer.window + setup.batched_tokens) if mixer.window else tokens
            total += held * _cached_numbers(mixer, setup.size) * setup.cached_number_bytes / setup.decode_context_size
    return total


def _cached_numbers(attention: Attention, size: int) -> int:
    """Each GPU has the whole of a latent cache, and otherwise at least one key head."""
    return attention.latent_size or 2 * math.ceil(attention.key_heads / size) * attention.head_size


def _numbers_per_token(layer: Layer, size: int) -> float:
    """An MLP holds its gate, its values and their product, beside its input, its output and the residual."""
    numbers = 3 * layer.mlp_width / size
    if experts := layer.experts:
        numbers += experts.top_k * (layer.hidden + 3 * experts.width / size)
    return numbers + 3 * layer.hidden

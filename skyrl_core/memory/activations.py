"""The bytes that each of a rank's tokens takes in one decoder layer on a GPU, where the layer is not compiled.

A layer is a list of stages. The backward pass visits them from the last, and frees what each has saved as it goes. A
bf16 tensor takes 2 bytes for each feature, and an fp32 one takes 4.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from skyrl_core.memory.shape import Attention, DeltaNet, Experts, Layer, ModelShape
from skyrl_core.mesh import Mesh

_DELTA_CHUNK = 64
_FP32_ROUTERS = ("mixtral", "deepseek_v3", "glm4_moe", "gemma4_text")


@dataclass(frozen=True)
class RowTraits:
    """What decides a layer's activations, beside its shape."""

    mesh: Mesh
    trains_all: bool = True
    """All weights are trained, and not only an adapter."""
    key_copies: float = 1
    """The keys that attention reads for each token of the row. Shared prefixes make it more than 1."""
    expert_load: float = 1
    """With expert parallelism, this rank's experts get this many times an even share of the tokens."""
    has_delta_kernel: bool = False


class Stage(NamedTuple):
    """One part of a layer."""

    saved: float
    """What it keeps for the backward pass."""
    backward: float
    """What its backward pass takes beyond that."""
    forward: float
    """What it takes at most in a pass without a gradient."""


class LayerBytes(NamedTuple):
    """What one token takes in a whole layer."""

    saved: float
    peak: float
    """The most in its backward pass, with what it has saved."""
    forward: float
    attention_output: float


def layer_bytes(shape: ModelShape, layer: Layer, traits: RowTraits) -> LayerBytes:
    """Adds a layer's stages up."""
    norm = norm_stage(shape, shape.hidden, traits)
    before = norm._replace(saved=norm.saved + 2 * shape.hidden)  # the next linear layer keeps its output
    after = [norm] if shape.is_gemma else []
    stages = [before]
    attention_output = 0
    if isinstance(mixer := layer.mixer, Attention):
        stages += _attention(shape, mixer, traits)
        attention_output = mixer.heads * (2 * mixer.head_size + 4) * (2 if shape.model_type == "gpt_oss" else 1)
    else:
        stages += _delta_net(mixer, traits)
    stages += [*after, before]
    feed_forward = [_mlp(layer, traits)] if layer.mlp_width else []
    if layer.experts and shape.is_gemma:
        feed_forward += [norm, before, before, *_experts(shape, layer.experts, traits), norm]
    elif layer.experts:
        feed_forward += _experts(shape, layer.experts, traits)
    stages += feed_forward + after
    if layer.input_size:
        stages.append(before)
    held = list(accumulate(stage.saved for stage in stages))
    return LayerBytes(
        saved=held[-1],
        peak=max(saved + stage.backward for saved, stage in zip(held, stages, strict=True)) + 2 * shape.hidden,
        forward=max(stage.forward for stage in stages) + 8 * shape.hidden,
        attention_output=attention_output,
    )


def norm_stage(shape: ModelShape, size: float, traits: RowTraits) -> Stage:
    """A norm keeps its input in fp32, and for the gradient of its weight also what it has normalised."""
    normalised = (4 if shape.has_wide_norms else 2) * traits.trains_all
    return Stage(saved=(4 + normalised) * size, backward=(16 - normalised) * size, forward=12 * size)


def splits_attention(attention: Attention, mesh: Mesh) -> bool:
    """Says whether tensor parallelism divides this attention's matrices."""
    return mesh.tensor > 1 and not attention.key_heads % mesh.tensor


def _attention(shape: ModelShape, attention: Attention, traits: RowTraits) -> list[Stage]:
    mesh = traits.mesh
    queries = attention.heads * attention.head_size
    keys = attention.key_heads * attention.head_size
    is_split = splits_attention(attention, mesh)
    # Where there are more ranks than key heads, each gets a copy of one.
    held_keys = math.lcm(attention.key_heads, mesh.ranks_per_row) * attention.head_size * traits.key_copies
    stages = []
    if is_split:
        gathered = 2 * shape.hidden * mesh.tensor
        stages.append(Stage(saved=gathered - 2 * shape.hidden, backward=2 * gathered, forward=0))
    if attention.has_norms:
        normed_keys = keys * (2 if shape.model_type == "gemma4_text" else 1) * attention.has_own_keys
        stages += [norm_stage(shape, normed_keys, traits), norm_stage(shape, queries, traits)]
    saved = 4 * queries + 4 * held_keys
    if attention.latent_size or mesh.context > 1 or (mesh.tensor > 1 and not is_split):
        saved += 2 * queries  # the output is copied on its way to the last matrix
    if attention.has_gate:
        saved += 4 * queries
    # The kernel's backward pass gives each copy of a key a gradient for every query head.
    backward = 6 * queries + 4 * held_keys + 4 * queries * (traits.key_copies - 1)
    return [*stages, Stage(saved, backward, forward=10 * queries + 6 * held_keys)]


def _delta_net(net: DeltaNet, traits: RowTraits) -> list[Stage]:
    channels = 2 * net.key_heads * net.key_size + net.value_heads * net.value_size
    keys = net.value_heads * net.key_size
    values = net.value_heads * net.value_size
    states = keys * net.value_size / _DELTA_CHUNK
    pairs = net.value_heads * _DELTA_CHUNK
    convolution = Stage(saved=4 * channels, backward=4 * channels, forward=6 * channels)
    if traits.has_delta_kernel:
        working = 4 * states + 8 * keys + 8 * values
        rule = Stage(saved=4 * keys + 2 * values + 2 * pairs, backward=working, forward=working)
    else:
        saved = 32 * keys + 16 * values + 8 * states + 24 * pairs
        rule = Stage(saved, backward=4 * states + 8 * values, forward=0.8 * saved)
    gated_norm = Stage(saved=20 * values, backward=10 * values, forward=16 * values)
    return [convolution, rule, gated_norm]


def _mlp(layer: Layer, traits: RowTraits) -> Stage:
    """It keeps the gate, its activation, the values and their product. A divided one also keeps the group's tokens."""
    width = layer.mlp_width
    gathered = 2 * layer.hidden * (traits.mesh.tensor - 1)
    return Stage(saved=8 * width + gathered, backward=4 * width + gathered, forward=6 * width + 2 * gathered)


def _experts(shape: ModelShape, experts: Experts, traits: RowTraits) -> list[Stage]:
    """Each token is copied for each of its experts, and their outputs are weighted in the dtype of the router's."""
    copies = experts.top_k * (traits.expert_load if traits.mesh.experts > 1 else 1)
    hidden = shape.hidden * copies
    width = experts.width * copies
    weighted = (4 if shape.model_type in _FP32_ROUTERS else 2) * hidden
    router = 4 * experts.count + (4 * shape.hidden if shape.model_type in ("deepseek_v3", "glm4_moe") else 0)
    activation = (14 if shape.model_type == "gpt_oss" else 6) * width
    inputs = 2 * hidden + 2 * width
    products = Stage(
        saved=router + inputs + activation,
        backward=2 * hidden + 4 * width,
        forward=2 * hidden + activation + 2 * width,
    )
    outputs = Stage(saved=2 * hidden, backward=3 * weighted - 2 * hidden, forward=4 * hidden + 2 * weighted)
    return [products, outputs]

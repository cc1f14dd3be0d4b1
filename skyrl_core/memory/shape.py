"""The sizes of a model's layers, read from its config.json without transformers, which takes seconds to import."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from skyrl_core.models.families import family_of

_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}
# What transformers assumes for the keys that published files leave out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma4_text": _GEMMA | {"sliding_window": 512, "sliding_window_pattern": 6, "global_head_dim": 512},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"full_attention_interval": 4},
    "qwen3_5_text": {"full_attention_interval": 4},
    "qwen3_5_moe_text": {"full_attention_interval": 4},
    "gpt_oss": {"sliding_window_pattern": 2},
}
_GATED_ATTENTION = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_GEMMAS = ("gemma3_text", "gemma4_text")
_NORMED_HEADS = ("qwen3", "qwen3_moe", *_GATED_ATTENTION, *_GEMMAS)
_MAX_LAYERS = 10_000


class UnknownShapeError(ValueError):
    """A config.json does not describe a model whose layers are known here."""


class Matrix(NamedTuple):
    """One linear layer."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Attention:
    """The heads of one attention layer."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None = None
    latent_size: int = 0
    """With latent attention, an engine caches only one vector of this size for all heads."""
    has_norms: bool = False
    has_gate: bool = False
    has_own_keys: bool = True
    """It does not use the keys and values of an earlier layer."""


@dataclass(frozen=True)
class DeltaNet:
    """The heads of one gated delta net."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class Layer:
    """One decoder layer. Its norms and biases are too small to count."""

    hidden: int
    mixer: Attention | DeltaNet
    mixer_matrices: tuple[Matrix, ...]
    mlp_width: int
    """The width of its dense MLP, or of its shared experts."""
    experts: Experts | None = None
    input_size: int = 0
    """The size of the embedding that it has for itself, as in the small Gemma 4 models."""

    @property
    def mlp_matrices(self) -> tuple[Matrix, ...]:
        """The linear layers of the dense MLP."""
        if not self.mlp_width:
            return ()
        widening = (Matrix(name, self.hidden, self.mlp_width) for name in ("gate_proj", "up_proj"))
        return (*widening, Matrix("down_proj", self.mlp_width, self.hidden))

    @property
    def expert_parameters(self) -> int:
        """The parameters of all routed experts."""
        return 3 * self.experts.count * self.experts.width * self.hidden if self.experts else 0

    @cached_property
    def parameters(self) -> int:
        """All of its parameters."""
        router = self.experts.count if self.experts else 0
        matrices = parameters_of(self.mixer_matrices + self.mlp_matrices)
        return matrices + self.expert_parameters + (router + 2 * self.input_size) * self.hidden


@dataclass(frozen=True)
class ModelShape:
    """A language model as the learner builds it, which is without any towers."""

    layers: tuple[Layer, ...]
    """It is empty for a model of which only the size is known."""
    embedding_parameters: int
    """All parameters outside the layers and the head."""
    hidden: int = 0
    vocabulary: int = 0
    is_tied: bool = True
    positions: int | None = None
    trained_positions: int = 0
    """Its positions before any RoPE scaling."""
    model_type: str = ""
    """The `model_type` of the language model."""
    stored_bytes: float = 2
    """The size of a weight in its files, which is less where they are quantised."""

    @property
    def head_parameters(self) -> int:
        """The parameters of the head, whether or not they are the embedding's."""
        return self.vocabulary * self.hidden

    @property
    def outer_parameters(self) -> int:
        """The parameters outside the layers."""
        return self.embedding_parameters + (0 if self.is_tied else self.head_parameters)

    @cached_property
    def parameters(self) -> int:
        """All of its parameters."""
        return self.outer_parameters + sum(layer.parameters for layer in self.layers)

    @property
    def is_gemma(self) -> bool:
        """Whether a norm also follows each attention and each MLP."""
        return self.model_type in _GEMMAS

    @property
    def has_wide_norms(self) -> bool:
        """Whether its norms apply their weight in fp32."""
        return self.model_type in (*_GEMMAS, *_GATED_ATTENTION, "gpt_oss")

    def adapter_parameters(self, rank: int, targets: tuple[str, ...] | None = None) -> int:
        """Counts the parameters of a LoRA adapter on the linear layers with these last names, or on all."""
        matrices = [matrix for layer in self.layers for matrix in layer.mixer_matrices + layer.mlp_matrices]
        return sum(rank * (each.inputs + each.outputs) for each in matrices if targets is None or each.name in targets)


def parameters_of(matrices: tuple[Matrix, ...]) -> int:
    """Counts the weights of some linear layers."""
    return sum(matrix.inputs * matrix.outputs for matrix in matrices)


def shape_of_size(parameters: int) -> ModelShape:
    """Returns the shape of a model of which only the number of parameters is known."""
    return ModelShape(layers=(), embedding_parameters=parameters)


def shape_of(config: Mapping[str, Any]) -> ModelShape:
    """Reads the contents of a config.json, or raises `UnknownShapeError`."""
    try:
        return _read(config)
    except UnknownShapeError:
        raise
    except KeyError as error:
        raise UnknownShapeError(f"its config.json lacks {error.args[0]}") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise UnknownShapeError(f"its config.json is malformed ({error})") from None


def _read(config: Mapping[str, Any]) -> ModelShape:
    own = config.get("text_config") or config
    for part in (config, own):
        if family_of(part["model_type"]) is None:
            raise UnknownShapeError(f"{part['model_type']} is not a listed family")
    text = _DEFAULTS.get(own["model_type"], {}) | {key: value for key, value in own.items() if value is not None}
    count = _size(text, "num_hidden_layers")
    if count > _MAX_LAYERS:
        raise ValueError(f"it has more than {_MAX_LAYERS} layers")
    hidden = _size(text, "hidden_size")
    vocabulary = _size(text, "vocab_size")
    layers = tuple(_layer(text, index) for index in range(count))
    layer_inputs = sum(layer.input_size for layer in layers)
    positions = _size(text, "max_position_embeddings") if "max_position_embeddings" in text else None
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    return ModelShape(
        layers=layers,
        embedding_parameters=vocabulary * hidden + layer_inputs * (text.get("vocab_size_per_layer_input", 0) + hidden),
        hidden=hidden,
        vocabulary=vocabulary,
        is_tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        positions=positions,
        trained_positions=rope.get("original_max_position_embeddings") or int((positions or 0) / rope.get("factor", 1)),
        model_type=text["model_type"],
        stored_bytes=_stored_bytes(config.get("quantization_config") or text.get("quantization_config")),
    )


def _size(text: Mapping[str, Any], key: str, default: int | None = None) -> int:
    size = text[key] if default is None else text.get(key, default)
    if not isinstance(size, int) or size <= 0:
        raise ValueError(f"{key} is not a positive whole number")
    return size


def _stored_bytes(quantization: Mapping[str, Any] | None) -> float:
    """Takes an unknown format for one of 4 bits, so that no model is thought larger than it is."""
    if not quantization:
        return 2
    return 1 if quantization.get("quant_method") == "fp8" or quantization.get("bits") == 8 else 0.5


def _layer(text: dict[str, Any], index: int) -> Layer:
    kind = _layer_kind(text, index)
    if text["model_type"] == "gemma4_text":
        text = text | _gemma4_changes(text, index, kind)
    mixer: Attention | DeltaNet
    if kind == "linear_attention":
        mixer, matrices = _delta_net(text)
    elif text.get("kv_lora_rank"):
        mixer, matrices = _latent_attention(text)
    else:
        mixer, matrices = _attention(text, index, slides=kind == "sliding_attention")
    experts = _experts(text, index)
    if experts is None or text["model_type"] == "gemma4_text":
        width = _size(text, "intermediate_size")
    else:
        width = text.get("shared_expert_intermediate_size", text.get("n_shared_experts", 0) * experts.width)
    return Layer(text["hidden_size"], mixer, matrices, width, experts, text.get("hidden_size_per_layer_input", 0))


def _layer_kind(text: Mapping[str, Any], index: int) -> str:
    if kinds := text.get("layer_types"):
        return kinds[index]
    if interval := text.get("full_attention_interval"):
        return "linear_attention" if (index + 1) % interval else "full_attention"
    if interval := text.get("sliding_window_pattern"):
        return "sliding_attention" if (index + 1) % interval else "full_attention"
    slides = text.get("sliding_window") and text.get("use_sliding_window", not text["model_type"].startswith("qwen"))
    return "sliding_attention" if slides else "full_attention"


def _gemma4_changes(text: Mapping[str, Any], index: int, kind: str) -> dict[str, Any]:
    """Returns how one layer differs from the config. transformers saves that by layer, and Google by kind."""
    changes: dict[str, Any] = {}
    if by_layer := text.get("per_layer_config"):
        changes = next((dict(own) for number, own in by_layer.items() if int(number) == index), {})
    elif kind == "full_attention":
        changes["head_dim"] = text["global_head_dim"]
        if text.get("attention_k_eq_v") and "num_global_key_value_heads" in text:
            changes["num_key_value_heads"] = text["num_global_key_value_heads"]
    if text.get("use_double_wide_mlp") and not _has_own_keys(text, index):
        changes["intermediate_size"] = 2 * text["intermediate_size"]
    return changes


def _has_own_keys(text: Mapping[str, Any], index: int) -> bool:
    return index < text["num_hidden_layers"] - text.get("num_kv_shared_layers", 0)


def _attention(text: Mapping[str, Any], index: int, *, slides: bool) -> tuple[Attention, tuple[Matrix, ...]]:
    hidden = text["hidden_size"]
    heads = _size(text, "num_attention_heads")
    attention = Attention(
        heads=heads,
        key_heads=_size(text, "num_key_value_heads", heads),
        head_size=_size(text, "head_dim", hidden // heads),
        window=_size(text, "sliding_window") if slides else None,
        has_norms=text["model_type"] in _NORMED_HEADS or bool(text.get("use_qk_norm")),
        has_gate=text["model_type"] in _GATED_ATTENTION,
        has_own_keys=_has_own_keys(text, index),
    )
    queries = heads * attention.head_size
    keys = attention.key_heads * attention.head_size
    matrices = [Matrix("q_proj", hidden, queries * (1 + attention.has_gate)), Matrix("o_proj", queries, hidden)]
    if attention.has_own_keys:
        matrices.append(Matrix("k_proj", hidden, keys))
        if slides or not text.get("attention_k_eq_v"):
            matrices.append(Matrix("v_proj", hidden, keys))
    return attention, tuple(matrices)


def _latent_attention(text: Mapping[str, Any]) -> tuple[Attention, tuple[Matrix, ...]]:
    hidden = text["hidden_size"]
    heads = _size(text, "num_attention_heads")
    rank = _size(text, "kv_lora_rank")
    plain = _size(text, "qk_nope_head_dim")
    rotated = _size(text, "qk_rope_head_dim")
    value = _size(text, "v_head_dim")
    queries = heads * (plain + rotated)
    matrices = [
        Matrix("kv_a_proj_with_mqa", hidden, rank + rotated),
        Matrix("kv_b_proj", rank, heads * (plain + value)),
        Matrix("o_proj", heads * value, hidden),
    ]
    if query_rank := text.get("q_lora_rank"):
        matrices += [Matrix("q_a_proj", hidden, query_rank), Matrix("q_b_proj", query_rank, queries)]
    else:
        matrices.append(Matrix("q_proj", hidden, queries))
    return Attention(heads, heads, plain + rotated, latent_size=rank + rotated), tuple(matrices)


def _delta_net(text: Mapping[str, Any]) -> tuple[DeltaNet, tuple[Matrix, ...]]:
    hidden = text["hidden_size"]
    net = DeltaNet(
        key_heads=_size(text, "linear_num_key_heads"),
        value_heads=_size(text, "linear_num_value_heads"),
        key_size=_size(text, "linear_key_head_dim"),
        value_size=_size(text, "linear_value_head_dim"),
    )
    keys = net.key_heads * net.key_size
    values = net.value_heads * net.value_size
    if text["model_type"] == "qwen3_next":
        widths = {"qkvz": 2 * keys + 2 * values, "ba": 2 * net.value_heads}
    else:
        widths = {"qkv": 2 * keys + values, "z": values, "b": net.value_heads, "a": net.value_heads}
    inputs = (Matrix(f"in_proj_{name}", hidden, width) for name, width in widths.items())
    return net, (*inputs, Matrix("out_proj", values, hidden))


def _experts(text: Mapping[str, Any], index: int) -> Experts | None:
    count = next((key for key in ("num_experts", "num_local_experts", "n_routed_experts") if text.get(key)), None)
    is_dense = (
        not text.get("enable_moe_block", True)
        or index < text.get("first_k_dense_replace", 0)
        or index in text.get("mlp_only_layers", ())
        or (index + 1) % text.get("decoder_sparse_step", 1)
    )
    if count is None or is_dense:
        return None
    return Experts(
        count=_size(text, count),
        top_k=_size(text, "top_k_experts" if "top_k_experts" in text else "num_experts_per_tok"),
        width=_size(text, "moe_intermediate_size" if "moe_intermediate_size" in text else "intermediate_size"),
    )

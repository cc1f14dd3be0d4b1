"""Builds a checkpoint's model without its weights, and reads the shapes of its layers from its config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from skyrl_core.models.families import family_of

# A tensor of more elements is a weight, and no buffer.
_MAX_HOST_ELEMENTS = 2**26


class AttentionShape(NamedTuple):
    """The sizes of one attention layer."""

    heads: int
    key_heads: int
    head_size: int
    cached_numbers: int
    """The size of one token's keys and values in an engine's cache."""
    window: int | None
    """How many tokens it sees, if not all."""


def read_config(folder: str | Path, overrides: Mapping[str, Any] | None = None) -> Any:
    """Returns the config of the model as it is trained: not quantised, and with the overrides in its language model."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.get_text_config().update(dict(overrides or {}))
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def build_model(config: Any, attention: str | None = None) -> Any:
    """Builds the model in fp32. Its weights are on the meta device, where they take no memory, but not its buffers.

    A listed multimodal model keeps its wrapper, so that its weights have the names that engines and PEFT expect, but
    loses its towers. Of an unlisted one it is not known which parts text needs.
    """
    import torch
    from torch.nn.modules.module import register_module_parameter_registration_hook
    from torch.overrides import TorchFunctionMode

    class LargeOnMeta(TorchFunctionMode):
        """The hook sees a weight only once it is allocated, and one layer's experts can take 30 GB."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func in (torch.empty, torch.zeros):
                without_memory = func(*args, **kwargs | {"device": "meta"})
                if without_memory.numel() > _MAX_HOST_ELEMENTS:
                    return without_memory
            return func(*args, **kwargs)

    def on_meta(module: Any, name: str, weight: Any) -> Any:
        return weight if weight.is_meta else torch.nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(on_meta), LargeOnMeta():
        model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation=attention)
    if _is_listed_multimodal(config):
        wrapper = model.base_model
        for name in dict(wrapper.named_children()).keys() - {"language_model"}:
            setattr(wrapper, name, None)
    return model


def auto_class(config: Any) -> Any:
    """Returns the class of transformers that builds this config's model with its language head."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    if _is_listed_multimodal(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _is_listed_multimodal(config: Any) -> bool:
    family = family_of(config.model_type)
    return family is not None and config.model_type in family.multimodal_types


def attention_shapes(text_config: Any) -> list[AttentionShape]:
    """Returns the shape of each attention layer. Recurrent layers are left out."""
    window = getattr(text_config, "sliding_window", None)
    uniform = ["sliding_attention" if window else "full_attention"] * text_config.num_hidden_layers
    layers_differ = getattr(text_config, "is_heterogeneous", False)
    shapes = []
    for index, kind in enumerate(getattr(text_config, "layer_types", None) or uniform):
        if kind in ("linear_attention", "conv", "mamba"):
            continue
        layer = text_config.per_layer_config[index] if layers_differ else text_config
        heads = layer.num_attention_heads
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        cached_numbers = 2 * key_heads * head_size
        if getattr(layer, "kv_lora_rank", None):  # latent attention caches one vector for all heads
            head_size = layer.qk_nope_head_dim + layer.qk_rope_head_dim
            cached_numbers = layer.kv_lora_rank + layer.qk_rope_head_dim
        slides = kind == "sliding_attention"
        shapes.append(AttentionShape(heads, key_heads, head_size, cached_numbers, window if slides else None))
    return shapes

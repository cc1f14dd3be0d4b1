"""A LoRA adapter, which PEFT puts into the model's own layers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_A, _B, _BASE = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer."


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    targets: tuple[str, ...]
    """The last names of linear layers."""
    seed: int = 0
    base_name: str | None = None
    """What an exported adapter says that it belongs to."""

    def peft_config(self) -> Any:
        from peft import LoraConfig

        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules=list(self.targets),
            task_type="CAUSAL_LM",
            base_model_name_or_path=self.base_name,
        )


def add_adapter(model: Any, settings: LoraSettings) -> None:
    """Freezes the rest. Each rank keeps a shard of what it draws, so all must draw the same."""
    from peft import inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        inject_adapter_in_model(settings.peft_config(), model)


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """By its scale, because PEFT's switch would also freeze weights behind FSDP's back."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def save_adapter(weights: Mapping[str, Tensor], settings: LoraSettings, folder: Path) -> None:
    """In PEFT's format, from whole tensors."""
    settings.peft_config().save_pretrained(str(folder))
    named = {f"base_model.model.{name.replace('.default.', '.')}": w.contiguous() for name, w in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def save_for_engines(weights: Mapping[str, Tensor], settings: LoraSettings, dtype: Any, folder: Path) -> list[Tensor]:
    """With the scale already in B, so that vLLM holds exactly the tensors that this returns."""
    scale = settings.alpha / settings.rank
    rounded = {name: (weight * scale if name.endswith(_B) else weight).to(dtype) for name, weight in weights.items()}
    save_adapter(rounded, replace(settings, alpha=settings.rank), folder)
    return list(rounded.values())


def merged(state: Mapping[str, Tensor], settings: LoraSettings) -> dict[str, Tensor]:
    """In fp32, where a small update does not round away."""
    whole = {name.replace(_BASE, "."): w.float() for name, w in state.items() if not name.endswith((_A, _B))}
    for layer in [name.removesuffix(_A) for name in state if name.endswith(_A)]:
        scale = settings.alpha / settings.rank
        whole[f"{layer}.weight"] = whole[f"{layer}.weight"].addmm(state[layer + _B], state[layer + _A], alpha=scale)
    return whole

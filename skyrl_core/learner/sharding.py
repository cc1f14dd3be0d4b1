"""Loads a model as FSDP2 shards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from skyrl_core import cpu_linear
from skyrl_core.learner.attention import PACKED_ATTENTION


@dataclass(frozen=True)
class ModelSettings:
    folder: str
    config_overrides: dict[str, Any] = field(default_factory=dict)
    shards: int = -1
    reshard_after_forward: bool = True
    cpu_offload: bool = False


def sharded_model(
    settings: ModelSettings,
    device: str,
    *,
    trained: bool,
    checkpointing: bool,
    packed: bool = True,
    kind: Any = AutoModelForCausalLM,
    prepare: Callable[[Any], None] = lambda _: None,
) -> PreTrainedModel:
    """No rank holds a copy of its own: the files stay mapped, and one layer at a time is widened and sharded.

    `prepare` may change the model first, alike on every rank.
    """
    config = AutoConfig.from_pretrained(settings.folder)
    config.update(settings.config_overrides)
    model = kind.from_pretrained(
        settings.folder,
        config=config,
        dtype=_stored_dtype(settings.folder),
        attn_implementation=PACKED_ATTENTION if packed else None,
    )
    model.requires_grad_(trained)
    prepare(model)
    if device == "cpu":
        cpu_linear.use_in(model)
    # The engine samples without dropout. Only the layers' own flag is set, since it gates checkpointing.
    model.eval()
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True

    compute_dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model.config.dtype = torch.float32 if trained else compute_dtype
    options: dict[str, Any] = {
        "mesh": _mesh(device, settings.shards),
        "mp_policy": MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda") if settings.cpu_offload else OffloadPolicy(),
    }
    for layer in layers:
        _cast_unsharded(layer, compute_dtype)
        fully_shard(layer, reshard_after_forward=settings.reshard_after_forward, **options)
    # The embedding and the head both fall to the root's group, which keeps them one parameter where they are tied.
    _cast_unsharded(model, compute_dtype)
    fully_shard(model, **options)
    return model


def _stored_dtype(folder: str) -> torch.dtype:
    """Asking for any other would make transformers copy every tensor, or round it. config.json may misstate it."""
    found = set()
    for path in Path(folder).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return torch.bfloat16 if found == {"BF16"} else torch.float16 if found == {"F16"} else torch.float32


def _cast_unsharded(module: torch.nn.Module, frozen_dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this leaves buffers such as the rotary frequencies in fp32."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen_dtype)


def _mesh(device: str, shards: int) -> DeviceMesh:
    ranks = dist.get_world_size()
    if shards == -1 or shards >= ranks:
        return init_device_mesh(device, (ranks,))
    return init_device_mesh(device, (ranks // shards, shards), mesh_dim_names=("replicate", "shard"))

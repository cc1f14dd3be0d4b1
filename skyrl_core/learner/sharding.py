"""Loads a model as shards over its mesh, and gathers and frees its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import Shard
from transformers import PreTrainedModel

from skyrl_core import cpu_linear
from skyrl_core.learner.attention import PACKED_ATTENTION
from skyrl_core.learner.checkpointing import Checkpointing
from skyrl_core.learner.delta_net import pack_delta_nets
from skyrl_core.learner.device_meshes import DeviceMeshes, fsdp_dimensions
from skyrl_core.learner.expert_parallel import split_experts
from skyrl_core.learner.loading import WeightLoader, replace_head_with_value_head
from skyrl_core.learner.tensor_parallel import split_matrices
from skyrl_core.mesh import Mesh
from skyrl_core.models.architecture import build_model, read_config


@dataclass(frozen=True)
class ModelSettings:
    """Where a model's files are, and how it is sharded."""

    folder: str
    config_overrides: dict[str, Any] = field(default_factory=dict)
    mesh: Mesh = field(default_factory=Mesh)
    """Its `context` and `tensor` must be the same for all of a learner's models, which run the same rows."""
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    grouped_experts: bool = True
    """A layer's experts run in one grouped matrix product where transformers has one, and not one after another."""


def load_sharded(
    settings: ModelSettings,
    device: str,
    *,
    trainable: bool,
    checkpointing: bool,
    packed: bool = True,
    as_critic: bool = False,
    prepare: Callable[[Any], None] | None = None,
    timeout_sec: float = 7200,
) -> PreTrainedModel:
    """Loads this rank's shards of a model: trainable weights in fp32, and frozen ones in the compute dtype.

    The model is sharded while it has no weights yet, so a rank reads and holds only its own part. `prepare` may add to
    the model first, alike on every rank.
    """
    config = read_config(settings.folder, settings.config_overrides)
    model = build_model(config, PACKED_ATTENTION if packed else None)
    if not settings.grouped_experts:
        model.set_experts_implementation("eager")
    if as_critic:
        replace_head_with_value_head(model)
    loader = WeightLoader(model, Path(settings.folder))
    if packed:
        pack_delta_nets(model, device)
    model.requires_grad_(trainable)
    if prepare:
        prepare(model)
    if device == "cpu":
        cpu_linear.use_in(model)
    model.eval()  # the engine samples without dropout
    model.checkpointing = Checkpointing(transformer_layers(model)) if checkpointing else None

    compute_dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model.config.dtype = torch.float32 if trainable else compute_dtype
    loader.move_to_meta(frozen_dtype=compute_dtype)
    _shard(model, settings, DeviceMeshes(settings.mesh, device, timeout_sec), compute_dtype)
    loader.fill("cpu" if settings.cpu_offload else device)
    return model


def _shard(model: Any, settings: ModelSettings, meshes: DeviceMeshes, compute_dtype: torch.dtype) -> None:
    """Splits what the mesh splits, and then has FSDP shard every weight over the ranks that have the same part."""
    pin_memory = meshes.dense.device_type == "cuda"
    offload = CPUOffloadPolicy(pin_memory=pin_memory) if settings.cpu_offload else OffloadPolicy()
    precision = partial(MixedPrecisionPolicy, param_dtype=compute_dtype, reduce_dtype=torch.float32)

    def shard(module: Any, mesh: DeviceMesh, *, cast_inputs: bool = True, **options: Any) -> None:
        policy = precision(cast_forward_inputs=cast_inputs)
        fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=offload, **options)
        if dist.get_world_size() > 1:  # FSDP would take a mean, over another number of ranks on each mesh
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    split = []
    if settings.mesh.experts > 1:
        split += [(module, meshes.experts) for module in split_experts(model, meshes)]
    if settings.mesh.tensor > 1:
        split += [(module, meshes.tensor) for module in split_matrices(model, meshes)]
    shard_in_layer = partial(shard, reshard_after_forward=settings.reshard_after_forward)
    for module, mesh in split:
        placement = partial(_even_placement, shards=mesh["shard"].size())
        shard_in_layer(module, fsdp_dimensions(mesh), cast_inputs=False, shard_placement_fn=placement)
    shards = settings.mesh.shards(dist.get_world_size())
    for layer in transformer_layers(model):
        shard_in_layer(layer, meshes.dense, shard_placement_fn=partial(_wide_placement, shards=shards))
    # The embedding and the head both fall to the root's group, which keeps them one parameter where they are tied.
    shard(model, meshes.dense)


def _even_placement(weight: Any, shards: int) -> Shard:
    """Picks the first axis that the shards divide evenly. A rank's experts are often fewer than their shards."""
    sizes = weight.to_local().shape
    return Shard(next((axis for axis, size in enumerate(sizes) if size % shards == 0), 0))


def _wide_placement(weight: Any, shards: int) -> Shard:
    """Shards a matrix by its columns where some ranks would get no row of it, if those divide evenly."""
    is_thin = weight.ndim == 2 and len(weight) < shards
    return Shard(1 if is_thin and weight.shape[1] % shards == 0 else 0)


def class_name(module: torch.nn.Module) -> str:
    """Returns the name that a module's class had before FSDP wrapped it."""
    return type(module).__name__.removeprefix("FSDP")


def transformer_layers(model: Any) -> list[Any]:
    """Returns the model's blocks, each of which FSDP gathers as a unit."""
    return [module for module in model.modules() if class_name(module) in model._no_split_modules]


def unsharded_runner(model: Any) -> Callable[[Callable[[], Any]], Any]:
    """Returns a function that runs some work as if it were the model's forward pass.

    FSDP gathers the head's weight, and reduces its gradient, only around a method that it knows. The work takes no
    arguments, because FSDP would round their tensors to the compute dtype.
    """
    model.run_unsharded = lambda work: work()
    register_fsdp_forward_method(model, "run_unsharded")
    return model.run_unsharded


def defer_all_reduce(model: Any, settings: ModelSettings, defer: bool) -> None:
    """Says whether replicas keep the next backward pass's gradient to themselves, until one that does not defer.

    FSDP holds such a sum on the GPU, in place of the gradient. So a model whose gradient is offloaded never defers.
    """
    model.set_requires_all_reduce(settings.cpu_offload or not defer)


def reshard(model: Any) -> None:
    """Frees the gathered weights that FSDP keeps for a backward pass, where none will come."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()

"""Where the learner's ranks and the engines go, or why they cannot fit. No Ray in here."""

from collections.abc import Sequence
from dataclasses import dataclass

from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.training.model_source import ModelSource

_GIB = 2**30
_CPU_KV_CACHE_BYTES = _GIB // 2
# What a process takes before it holds a model, rounded down, so that only hopeless layouts are refused.
_ENGINE_BYTES, _RANK_BYTES, _WORKER_BYTES = 1.0 * _GIB, 0.5 * _GIB, 0.4 * _GIB
# fp32 weights, gradients and AdamW's two moments.
_LEARNER_BYTES_PER_PARAMETER = 16


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory_bytes: int
    gpu_memory_bytes: int | None = None
    """Of its smallest GPU, where that is known."""


@dataclass(frozen=True)
class Layout:
    device: str
    engine_dtype: str
    transport: str
    shares_gpus: bool
    """Engine i sits on the GPU of rank i."""
    single_node: bool
    cpus_per_node: int
    kv_cache_bytes: int | None


def plan_layout(config: Config, nodes: Sequence[Node], model: ModelSource) -> Layout:
    placement, generator = config.trainer.placement, config.generator
    if placement.policy_num_nodes > len(nodes):
        raise UserError(
            f"The layout does not fit: trainer.placement.policy_num_nodes is {placement.policy_num_nodes}, and the "
            f"cluster has {len(nodes)} node(s). To use more, start Ray on them and set RAY_ADDRESS."
        )
    gpus = sum(node.gpus for node in nodes)
    dtype = generator.model_dtype if generator.model_dtype != "auto" else "bfloat16" if gpus else "float32"
    shares = bool(gpus) and (placement.colocate_all or gpus == 1)
    width = 4 if dtype == "float32" else 2
    cache = generator.engine_init_kwargs.kv_cache_memory_bytes
    if gpus:
        _check_gpus(config, nodes, shares)
        _check_gpu_memory(config, nodes, shares, model.parameters, width)
    else:
        # vLLM refuses to start unless the cache holds one whole window.
        cache = cache or max(_CPU_KV_CACHE_BYTES, 2 * model.context_window * model.cached_numbers_per_token * width)
        _check_memory(config, nodes, model.parameters, cache + model.parameters * width)
    transport = generator.weight_sync_backend if gpus and not shares else "gloo"
    cpus = max(1, min(node.cpus for node in nodes))
    return Layout("cuda" if gpus else "cpu", dtype, transport, shares, len(nodes) == 1, cpus, cache)


def _check_gpus(config: Config, nodes: Sequence[Node], shares: bool) -> None:
    placement, ranks, engines = config.trainer.placement, config.learner_ranks, config.generator.num_inference_engines
    large_enough = sum(node.gpus >= placement.policy_num_gpus_per_node for node in nodes)
    if large_enough < placement.policy_num_nodes:
        raise UserError(
            f"The layout does not fit: trainer.placement asks for {placement.policy_num_nodes} node(s) with "
            f"{placement.policy_num_gpus_per_node} GPUs, and the cluster has {large_enough}."
        )
    if shares and engines > ranks:
        raise UserError(
            f"The layout does not fit: the engines share the learner's {ranks} GPU(s), one on each, and "
            f"generator.num_inference_engines is {engines}."
        )
    gpus = sum(node.gpus for node in nodes)
    if not shares and ranks + engines > gpus:
        raise UserError(
            f"The layout does not fit: {ranks} learner rank(s) and {engines} engine(s) need {ranks + engines} GPUs, "
            f"and the cluster has {gpus}. Lower generator.num_inference_engines or trainer.placement."
        )


def _shards(config: Config) -> int:
    shards = config.trainer.policy.fsdp_config.fsdp_size
    return config.learner_ranks if shards == -1 else shards


def _check_gpu_memory(config: Config, nodes: Sequence[Node], shares: bool, parameters: int, width: int) -> None:
    """Weights and optimiser state only: what passes can still run out of memory for activations."""
    loading = config.trainer.placement.policy_num_gpus_per_node * parameters * 4
    if loading > max(node.memory_bytes for node in nodes):
        raise UserError(
            "The layout does not fit: each learner rank loads the whole model in fp32, which takes "
            f"{loading / _GIB:.1f} GiB of a node's memory, and no node has that much."
        )
    size = max((node.gpu_memory_bytes for node in nodes if node.gpu_memory_bytes), default=None)
    if size is None:
        return
    for_engine = size * config.generator.gpu_memory_utilization
    if parameters * width > for_engine:
        raise UserError(
            f"The layout does not fit: an engine's weights take {parameters * width / _GIB:.1f} GiB, and "
            f"generator.gpu_memory_utilization gives it {for_engine / _GIB:.1f} GiB."
        )
    if cache := config.generator.engine_init_kwargs.kv_cache_memory_bytes:
        for_engine = parameters * width + cache
    needed, left = parameters * _LEARNER_BYTES_PER_PARAMETER / _shards(config), size - for_engine * shares
    if needed > left:
        raise UserError(
            f"The layout does not fit: a learner rank needs at least {needed / _GIB:.1f} GiB, and its GPU has "
            f"{left / _GIB:.1f} GiB for it. Shard over more GPUs, or on shared ones lower "
            "generator.gpu_memory_utilization."
        )


def _check_memory(config: Config, nodes: Sequence[Node], parameters: int, engine_bytes: int) -> None:
    ranks, engines = config.learner_ranks, config.generator.num_inference_engines
    needed = ranks * _RANK_BYTES + ranks // _shards(config) * parameters * _LEARNER_BYTES_PER_PARAMETER
    needed += engines * (_ENGINE_BYTES + engine_bytes)
    needed += config.rollout_workers * _WORKER_BYTES
    available = sum(node.memory_bytes for node in nodes)
    if needed > available:
        raise UserError(
            f"The layout does not fit: without GPUs, {ranks} learner rank(s), {engines} engine(s) and "
            f"{config.rollout_workers} rollout worker(s) need at least {needed / _GIB:.1f} GiB of memory, and "
            f"{available / _GIB:.1f} GiB is available. Lower generator.num_inference_engines or trainer.placement."
        )

"""Where a job's roles go on a cluster, or why they cannot fit. Nothing here needs Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from skyrl_core.config.megatron import describe_translation
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.memory.rank import rank_memory
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.forecast import GIB, Hardware
from skyrl_core.placement.memory_check import check_memory
from skyrl_core.placement.roles import Roles, is_loopback, training_roles
from skyrl_core.placement.scorers import blocks_left_over, describe_scorers, scorer_settings
from skyrl_core.placement.setups import rank_setup
from skyrl_core.placement.shapes import loaded_shapes
from skyrl_core.scheduling.batch import Room

_CPU_KV_CACHE_BYTES = GIB // 2
# What a process takes before it holds a model, rounded down, so that only hopeless layouts are refused.
_ENGINE_BYTES = 1.0 * GIB
_RANK_BYTES = 0.5 * GIB
_WORKER_BYTES = 0.4 * GIB
_MAX_SHARE_BESIDE_RANK = 0.5


@dataclass(frozen=True)
class Node:
    """What one machine of the cluster has to offer."""

    cpus: int
    gpus: int
    memory_bytes: int
    gpu_sizes: tuple[int, ...] = ()
    """The bytes of each GPU that the job may be given, where they are known."""


@dataclass(frozen=True)
class Layout:
    """A job's roles, and how they run on the cluster at hand."""

    roles: Roles
    device: str
    engine_dtype: str
    transport: str
    shares_gpus: bool
    """The engines sit on the ranks' GPUs, in order."""
    single_node: bool
    cpus_per_node: int
    """The cores for the ranks' threads, and as many for the engines'. Where both work at once, each has half a node."""
    kv_cache_bytes: int | None
    engines_sleep: bool = False
    """Engines and ranks do not fit on their shared GPUs at once, so each side leaves them while the other works."""
    rank_gpu_share: float | None = None
    """The share of its GPU that a rank must keep within, where an engine that stays awake counts on the rest."""
    spare_cpus: int = 0
    """The other cores of a node, which its engines may use while those are idle."""
    room: Room | None = None
    """How large the ranks' passes can be. It is None on CPUs, and where memory cannot be predicted."""
    memory_lines: tuple[str, ...] = ()
    """The prediction of memory, in words."""
    memory_warnings: tuple[str, ...] = ()


def smallest_node(roles: Roles) -> int:
    """Returns the GPUs that a node needs for its ranks, for an engine, or for a model that scores episodes."""
    return max(roles.ranks_per_node, roles.engine_size if roles.local_engines else 0, *roles.scorer_blocks)


def nodes_needed(roles: Roles, node_size: int) -> int:
    """Counts the nodes that the roles fill. Engines take what the ranks leave of their nodes, and never span two."""
    blocks = roles.scorer_blocks + [roles.engine_size] * (0 if roles.colocated else roles.local_engines)
    blocks = blocks_left_over(blocks, [node_size - roles.ranks_per_node] * roles.learner_nodes)
    nodes = roles.learner_nodes
    while blocks:
        blocks = blocks_left_over(blocks, [max(node_size, *blocks)])
        nodes += 1
    return nodes


def is_meant_for_one_gpu(config: Config, roles: Roles) -> bool:
    """Says whether the job is one rank and one engine, and the engine leaves the rank at least half of a GPU."""
    return roles.can_share_one_gpu and config.generator.gpu_memory_utilization <= _MAX_SHARE_BESIDE_RANK


def describe_layout(config: Config, roles: Roles | None = None) -> list[str]:
    """Says what the roles, by default a training run's, ask of a cluster whose nodes are like the learner's."""
    roles = roles or training_roles(config)
    lines = []
    if learner := roles.learner:
        trainer = config.trainer
        mesh = trainer.policy_mesh.describe(roles.ranks)
        reference = "with a" if learner.uses_reference else "without a"
        critic = ", and a critic" if learner.has_critic else ""
        lines.append(
            f"Learner: {roles.ranks} rank(s) on {learner.nodes} node(s), as {mesh}, {reference} reference model{critic}"
        )
        if learner.holds_reference and (other := trainer.mesh_of(trainer.ref).describe(roles.ranks)) != mesh:
            lines.append(f"Reference model: {other}")
        if trainer.strategy == "megatron":
            lines.append(describe_translation(trainer.policy.megatron_config))
    if engines := roles.engines:
        where = "" if roles.local_engines else ", on running servers"
        lines.append(f"Engines: {engines.count} x {engines.size} GPU(s){where}")
    if is_meant_for_one_gpu(config, roles) and not roles.colocated:
        return [*lines, "Total: 1 GPU, shared. On a machine with two, each has its own"]
    return lines + describe_scorers(roles) + _describe_total(roles)


def _describe_total(roles: Roles) -> list[str]:
    if roles.colocated:
        _check_sharing(roles)
        gpus = roles.ranks + roles.scorer_gpus
        node_size = max([roles.ranks_per_node, *roles.scorer_blocks])
        return [f"Total: {gpus} GPU(s), shared, on {nodes_needed(roles, node_size)} node(s) of {node_size}"]
    lines = []
    if roles.can_share_one_gpu:
        lines.append("On a machine with one GPU, the two share it")
    parts = [roles.ranks, roles.engine_gpus]
    if roles.scorer_gpus:
        parts.append(roles.scorer_gpus)
    node_size = smallest_node(roles)
    nodes = nodes_needed(roles, node_size)
    return [*lines, f"Total: {' + '.join(map(str, parts))} = {sum(parts)} GPUs, on {nodes} node(s) of {node_size}"]


def plan_layout(config: Config, nodes: Sequence[Node], model: ModelSource, roles: Roles | None = None) -> Layout:
    """Lays the roles, by default a training run's, out on the nodes. It raises `UserError` if they cannot fit."""
    roles = roles or training_roles(config)
    if roles.learner_nodes > len(nodes):
        raise UserError(
            f"The layout does not fit: trainer.placement.policy_num_nodes is {roles.learner_nodes}, and the "
            f"cluster has {len(nodes)} node(s). To use more, start Ray on them and set RAY_ADDRESS."
        )
    gpus = sum(node.gpus for node in nodes)
    dtype = config.generator.model_dtype
    if dtype == "auto":
        dtype = "bfloat16" if gpus else "float32"
    number_bytes = 4 if dtype == "float32" else 2
    cache = config.generator.engine_init_kwargs.kv_cache_memory_bytes
    if not gpus and not cache:
        # vLLM refuses to start unless the cache holds one whole window.
        cache = max(_CPU_KV_CACHE_BYTES, 2 * model.context_window * model.cached_numbers_per_token * number_bytes)
    engines = roles.engines
    trains_and_samples = roles.ranks > 0 and roles.local_engines > 0
    shares_gpus = trains_and_samples and gpus > 0 and (roles.colocated or gpus == 1)
    node_cpus = min(node.cpus for node in nodes)
    works_at_once = trains_and_samples and engines and engines.runs_beside_learner
    cpus = max(1, node_cpus // 2 if works_at_once else node_cpus)
    transport = engines.transport if engines and gpus else "gloo"
    layout = Layout(
        roles=roles,
        device="cuda" if gpus else "cpu",
        engine_dtype=dtype,
        transport="ipc" if shares_gpus and transport == "nccl" else transport,
        shares_gpus=shares_gpus,
        single_node=len(nodes) == 1 and all(map(is_loopback, roles.server_urls)),
        cpus_per_node=cpus,
        spare_cpus=max(0, node_cpus - cpus),
        kv_cache_bytes=cache,
    )
    if not gpus:
        engine_weights = model.parameters * number_bytes / roles.engine_size
        _check_cpu_memory(nodes, roles, _cpu_rank_bytes(config, roles, model), (cache or 0) + engine_weights)
        return layout
    _check_gpus(nodes, layout)
    check = check_memory(config, roles, loaded_shapes(model), _hardware(nodes, shares_gpus))
    # With a stated cache, an engine may take far less than its share.
    engine_keeps_share = shares_gpus and not check.forecast.engines_sleep and not cache
    return replace(
        layout,
        engines_sleep=check.forecast.engines_sleep,
        rank_gpu_share=1 - config.generator.gpu_memory_utilization if engine_keeps_share else None,
        room=check.forecast.room,
        memory_lines=tuple(check.lines),
        memory_warnings=tuple(check.warnings),
    )


def _hardware(nodes: Sequence[Node], shares_gpus: bool) -> Hardware:
    """A job is refused only if it fits on no GPU, and fills only what every GPU has."""
    sizes = [size for node in nodes if node.gpus for size in node.gpu_sizes or [0]]
    return Hardware(
        gpu_bytes=max(sizes) if all(sizes) else None,
        smallest_gpu_bytes=min(sizes) or None,
        host_bytes=max(node.memory_bytes for node in nodes),
        shares_gpus=shares_gpus,
        gpus_per_node=max(node.gpus for node in nodes),
        is_running=True,
    )


def _check_sharing(roles: Roles) -> None:
    count = roles.engines.count if roles.engines else 0
    if count * roles.engine_size > roles.ranks or roles.ranks_per_node % roles.engine_size:
        raise UserError(
            f"The layout does not fit: the engines share the learner's {roles.ranks} GPU(s), {roles.ranks_per_node} to "
            f"a node, which cannot be divided among generator.num_inference_engines={count} with "
            f"generator.inference_engine_tensor_parallel_size={roles.engine_size}."
        )


def _check_gpus(nodes: Sequence[Node], layout: Layout) -> None:
    roles = layout.roles
    free = sorted((node.gpus for node in nodes), reverse=True)
    large_enough = sum(gpus >= roles.ranks_per_node for gpus in free)
    if large_enough < roles.learner_nodes:
        raise UserError(
            f"The layout does not fit: trainer.placement asks for {roles.learner_nodes} node(s) with "
            f"{roles.ranks_per_node} GPUs, and the cluster has {large_enough}."
        )
    for index in range(roles.learner_nodes):
        free[index] -= roles.ranks_per_node
    engines = [roles.engine_size] * (0 if layout.shares_gpus else roles.local_engines)
    if not blocks_left_over(engines, free) and blocks_left_over([*engines, *roles.scorer_blocks], free):
        shortage = "no GPU is left" if sum(free) == sum(engines) else "no node has enough GPUs left"
        raise UserError(f"The layout does not fit: {shortage} for {scorer_settings(roles)}.")
    if layout.shares_gpus:
        _check_sharing(roles)
    elif roles.local_engines > sum(gpus // roles.engine_size for gpus in free):
        needed = roles.ranks + roles.engine_gpus
        total = sum(node.gpus for node in nodes)
        hint = f" An engine's {roles.engine_size} GPUs must be on one node." if needed <= total else ""
        raise UserError(
            f"The layout does not fit: {roles.ranks} learner rank(s) and {roles.local_engines} engine(s) need {needed} "
            f"GPUs, and the cluster has {total}.{hint} Lower generator.num_inference_engines or trainer.placement."
        )


def _cpu_rank_bytes(config: Config, roles: Roles, model: ModelSource) -> float:
    """Counts weights and their state. The formula for activations is that of a GPU's kernels and dtype."""
    if roles.learner is None:
        return 0
    setup = rank_setup(config, roles, loaded_shapes(model, with_layers=False))
    rank = rank_memory(replace(setup, frozen_bytes=4), tokens=0)
    return rank.state + rank.offloaded


def _check_cpu_memory(nodes: Sequence[Node], roles: Roles, rank_bytes: float, engine_bytes: float) -> None:
    needed = roles.ranks * (_RANK_BYTES + rank_bytes)
    needed += roles.engine_gpus * (_ENGINE_BYTES + engine_bytes)
    needed += roles.rollout_workers * _WORKER_BYTES
    available = sum(node.memory_bytes for node in nodes)
    if needed > available:
        raise UserError(
            f"The layout does not fit: without GPUs, {roles.ranks} learner rank(s), {roles.engine_gpus} "
            f"engine process(es) and {roles.rollout_workers} rollout worker(s) need at least {needed / GIB:.1f} GiB "
            f"of memory, and {available / GIB:.1f} GiB is available. Lower generator.num_inference_engines or "
            "trainer.placement."
        )

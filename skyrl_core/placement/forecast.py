"""Predicts what each of a job's processes takes of its GPU and its node, and how large micro-batches can then be."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

from skyrl_core.config.schema import Config
from skyrl_core.memory.engine import EngineSetup, engine_memory
from skyrl_core.memory.rank import EXPORT_FILE_BYTES, SYNC_BUFFER_BYTES, RankMemory, largest_tensor, rank_memory
from skyrl_core.placement.roles import Roles, is_loopback
from skyrl_core.placement.setups import engine_setup, rank_setup, reference_setup, teacher_setup, window_of
from skyrl_core.placement.shapes import RunShapes
from skyrl_core.scheduling.batch import MAX_KEY_COPIES, PassLimits, Room, pass_limits

GIB = 2**30
# What a process holds on its GPU beside its tensors. These are allowances, and not measurements.
_CONTEXT_BYTES = 1.5 * GIB
_COLLECTIVES_BYTES = 1.5 * GIB
_SLEEPING_ENGINE_BYTES = 2.5 * GIB
_IPC_BUFFER_BYTES = GIB / 4
_HOST_PROCESS_BYTES = 3 * GIB
_USUAL_GPUS_PER_NODE = 8
# By how much each kind of figure may be too high. Only what exceeds the memory even then is refused.
_TRACED = 0.1
_UNTRACED = 0.3
_ALLOWANCE = 0.7

_FILLED_SHARE = 0.85
"""Micro-batches grow until the tensors take this share of what is left for them."""
_AWAKE_SHARE = 0.95
"""Engines on shared GPUs stay awake if the smallest micro-batch takes at most this share of it."""
_MAX_FILLED_TOKENS = 2**17
_TOKEN_STEP = 256
# A filled row must also hold the worst that its episodes can ask for.
_MAX_EXPERT_LOAD = 2


@dataclass(frozen=True)
class Hardware:
    """The memory that a job is to run in, as far as it is known."""

    gpu_bytes: float | None = None
    host_bytes: float | None = None
    shares_gpus: bool = False
    """The engines sit on the ranks' GPUs."""
    smallest_gpu_bytes: float | None = None
    """Where GPUs differ, `gpu_bytes` is the largest, and a rank may land on one of this size."""
    gpus_per_node: int | None = None
    is_running: bool = False
    """These are the nodes of a running cluster, which cannot grow."""


class Part(NamedTuple):
    """One thing that takes memory."""

    name: str
    size: float
    error: float = 0.0
    """The share by which the size may be too high."""


@dataclass(frozen=True)
class Need:
    """The most that one kind of process takes of one kind of memory."""

    who: str
    parts: tuple[Part, ...]
    available: float | None
    where: str = "its GPU"
    on_host: bool = False
    is_shown: bool = True
    """It is reported even where it fits."""
    can_refuse: bool = True

    @property
    def total(self) -> float:
        """The predicted bytes."""
        return sum(part.size for part in self.parts)

    @property
    def excess(self) -> float:
        """The predicted bytes for which there is no room."""
        return 0 if self.available is None else max(self.total - self.available, 0)

    @property
    def error(self) -> float:
        """The bytes by which the prediction may err."""
        return sum(part.size * part.error for part in self.parts)

    @property
    def cannot_fit(self) -> bool:
        """Whether there is no room even if the prediction errs as much as it may."""
        return self.can_refuse and self.excess > self.error


@dataclass(frozen=True)
class Forecast:
    """A job's needs, and what has been decided from them."""

    needs: tuple[Need, ...]
    room: Room | None = None
    tokens: int | None = None
    """The learner's largest micro-batch."""
    engines_sleep: bool = False

    @property
    def excess(self) -> float:
        """The bytes that are missing, over all needs."""
        return sum(need.excess for need in self.needs)

    @property
    def excess_at_worst(self) -> float:
        """The bytes that would be missing if every prediction were too low by its whole error."""
        return sum(max(need.total + need.error - need.available, 0) for need in self.needs if need.available)


def forecast(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Forecast:
    """Predicts the memory of a job on GPUs."""
    result = _Learner(config, roles, shapes, hardware).forecast() if roles.learner else Forecast(())
    others: list[Need] = []
    if roles.local_engines:
        others += _policy_engine(config, roles, shapes, hardware)
    others += _scorers(config, roles, shapes, hardware)
    others += _other_node(config, roles, shapes, hardware)
    return replace(result, needs=tuple(sorted([*result.needs, *others], key=lambda need: need.on_host)))


class _Learner:
    """The memory of the learner's GPUs and nodes, which engines may share."""

    def __init__(self, config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> None:
        self._config = config
        self._roles = roles
        self._shapes = shapes
        self._hardware = hardware
        self._window = window_of(config, shapes)
        self._setup = rank_setup(config, roles, shapes)
        self._gpu_bytes = hardware.smallest_gpu_bytes or hardware.gpu_bytes
        self._overhead = _CONTEXT_BYTES + _COLLECTIVES_BYTES * (roles.ranks > 1)

    def forecast(self) -> Forecast:
        """Lets the engines sleep if they must, fills what is then left, and predicts the result."""
        trainer = self._config.trainer
        least = pass_limits(trainer, self._window, Room(self._window, self._window))
        sleeps = self._must_sleep(rank_memory(self._setup, *least))
        room = self._room(sleeps, least.tokens)
        limits = pass_limits(trainer, self._window, room) if room else self._unfilled_limits(least)
        setup = replace(self._setup, checkpointing="selective") if room and room.is_selective else self._setup
        rank = rank_memory(setup, *limits)
        needs = (*self._gpu_needs(rank, sleeps), *self._host_needs(rank, sleeps))
        return Forecast(needs, room, limits.tokens, sleeps)

    def _unfilled_limits(self, least: PassLimits) -> PassLimits:
        """Without a GPU's size there is no telling how far passes will grow, so the least that they need is given."""
        return pass_limits(self._config.trainer, self._window) if self._gpu_bytes else least

    def _must_sleep(self, rank: RankMemory) -> bool:
        if not (self._hardware.shares_gpus and self._roles.rollout_workers):  # a server's clients sample at any time
            return False
        if not self._gpu_bytes or (not self._shapes.knows_layers and self._roles.colocated):
            return self._roles.colocated
        left = self._left_for_tensors(sleeps=False)
        return rank.peak > _AWAKE_SHARE * left and self._left_for_tensors(sleeps=True) > left

    def _left_for_tensors(self, *, sleeps: bool) -> float:
        assert self._gpu_bytes
        return self._gpu_bytes - self._overhead - self._engine(self._gpu_bytes, sleeps).size

    def _engine(self, gpu_bytes: float | None, sleeps: bool) -> Part:
        """Returns what an engine holds of a rank's GPU while the rank trains."""
        if not self._hardware.shares_gpus:
            return Part("the engine", 0)
        if sleeps:
            return Part("the sleeping engine", _SLEEPING_ENGINE_BYTES, _ALLOWANCE)
        return Part("the engine", _engine_bytes(self._config, self._shapes, gpu_bytes or 0))

    def _can_fill(self) -> bool:
        """Says whether the prediction covers all that a rank's GPU will hold."""
        roles = self._roles
        urls = [*roles.server_urls, *(role.teacher.url for role in roles.teachers if role.teacher.url)]
        has_servers_nearby = any(map(is_loopback, urls))
        has_tenants = roles.engines is not None and not roles.rollout_workers  # each brings an adapter and its state
        has_masks = not self._config.trainer.packs_samples  # those of padded rows grow with the square of their length
        is_known = bool(self._gpu_bytes) and self._shapes.knows_layers
        return is_known and not (has_servers_nearby or has_tenants or has_masks)

    def _room(self, sleeps: bool, least_tokens: int) -> Room | None:
        """Returns how far passes can grow, or None where that is not known."""
        config = self._config
        trainer = config.trainer
        if not self._can_fill():
            return None
        fillable = _FILLED_SHARE * self._left_for_tensors(sleeps=sleeps)
        worst = replace(
            self._setup,
            key_copies=MAX_KEY_COPIES if trainer.share_prefixes else 1,
            expert_load=min(trainer.policy_mesh.experts, _MAX_EXPERT_LOAD),
        )
        selective = replace(worst, checkpointing="selective")
        may_choose = trainer.gradient_checkpointing and trainer.selective_checkpointing == "auto"
        if may_choose and rank_memory(selective, least_tokens).peak <= fillable:
            worst = selective
        window = self._window
        most = max(_MAX_FILLED_TOKENS * trainer.policy_mesh.ranks_per_row, window)
        tokens = _largest(_TOKEN_STEP, most, lambda count: rank_memory(worst, count).peak, fillable)
        most = max(trainer.micro_forward_batch_size_per_gpu * window, tokens)
        return Room(
            tokens=tokens,
            forward_tokens=_largest(tokens, most, lambda count: rank_memory(worst, tokens, count).peak, fillable),
            is_selective=worst.checkpointing == "selective",
            # Tokens that were routed to different experts share no position.
            counts_prefixes_once=trainer.share_prefixes and not config.replays_routing,
        )

    def _gpu_needs(self, rank: RankMemory, sleeps: bool) -> Iterator[Need]:
        gpu_bytes = self._hardware.gpu_bytes
        state, working, context = _rank_parts(rank, self._overhead)
        if not self._config.generator.engine_init_kwargs.max_model_len:
            working = working._replace(error=1)  # the model's own window may be far longer than any episode
        yield Need("A learner rank", (state, working, context, self._engine(gpu_bytes, sleeps)), gpu_bytes)
        if not sleeps:
            return
        parts = (
            Part("the rank's weights", rank.weights),
            Part("the engine's", engine_memory(engine_setup(self._config, self._shapes)).weights),
            Part("buffers", _IPC_BUFFER_BYTES + 4 * largest_tensor(self._shapes.policy), _UNTRACED),
            context._replace(size=context.size + _SLEEPING_ENGINE_BYTES),
        )
        yield Need("A sync on a shared GPU", parts, gpu_bytes, is_shown=False)
        awake = self._engine(gpu_bytes, sleeps=False)
        parked = context._replace(name="the resting rank", size=_CONTEXT_BYTES)
        yield Need("Sampling on a shared GPU", (awake, parked), gpu_bytes, is_shown=False)

    def _host_needs(self, rank: RankMemory, sleeps: bool) -> Iterator[Need]:
        config = self._config
        roles = self._roles
        ranks = roles.ranks_per_node
        engines = min(ranks, roles.engine_gpus) if self._hardware.shares_gpus else 0
        offloaded = Part("cpu_offload", ranks * rank.offloaded)
        parts = [offloaded]
        if sleeps:
            parts.append(Part("the ranks' state while engines sample", ranks * rank.resting))
        if sleeps and self._shapes.adapter_parameters:
            weights = engine_memory(engine_setup(config, self._shapes)).weights
            parts.append(Part("the sleeping engines' weights", engines * weights))
        if config.trainer.ckpt_interval > 0:
            parts.append(Part("a checkpoint's copy", ranks * rank.saved))
        if config.exports_in_background:
            parts.append(Part("an export's copy", self._export_bytes_on_a_node()))
        if self._shapes.reward and not roles.reward_model_gpus:
            parts.append(Part("the reward model", 4 * self._shapes.reward.parameters))
        neighbours = min(_other_gpus(roles, self._hardware), _gpus_per_node(roles, self._hardware) - ranks)
        parts.append(Part("processes", (ranks + engines + neighbours) * _HOST_PROCESS_BYTES, _ALLOWANCE))
        # A node may have more than is known of: swap, Ray's object store, or on a GH200 the GPUs' own memory.
        need = Need("A learner node", tuple(parts), self._hardware.host_bytes, "the node", True, can_refuse=False)
        yield need
        if self._hardware.is_running and offloaded.size > (self._hardware.host_bytes or offloaded.size):
            yield replace(need, who="cpu_offload", parts=(offloaded,), can_refuse=True)

    def _export_bytes_on_a_node(self) -> float:
        """Returns the first node's share of an export, which is the largest, since the ranks take files in turn."""
        roles = self._roles
        whole = self._shapes.policy.parameters * self._config.export_bytes_per_weight
        rounds, rest = divmod(ceil(whole / EXPORT_FILE_BYTES), roles.ranks)
        files = rounds * roles.ranks_per_node + min(rest, roles.ranks_per_node)
        return min(whole, files * EXPORT_FILE_BYTES)


def _gpus_per_node(roles: Roles, hardware: Hardware) -> int:
    return max(hardware.gpus_per_node or _USUAL_GPUS_PER_NODE, roles.ranks_per_node)


def _other_gpus(roles: Roles, hardware: Hardware) -> int:
    """Returns the GPUs that hold no rank of the learner. Each has one process."""
    return roles.scorer_gpus + (0 if hardware.shares_gpus else roles.engine_gpus)


def _other_node(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Iterator[Need]:
    """Yields the host memory of the fullest node without a rank of the learner, if the job needs such a node."""
    gpus = _gpus_per_node(roles, hardware)
    others = _other_gpus(roles, hardware)
    if roles.ranks + others <= roles.learner_nodes * gpus:
        return
    parts = [Part("processes", min(others, gpus) * _HOST_PROCESS_BYTES, _ALLOWANCE)]
    if roles.reference:
        rank = rank_memory(reference_setup(config, roles, shapes), window_of(config, shapes))
        parts.append(Part("the reference's cpu_offload", roles.reference.ranks_per_node * rank.offloaded))
    yield Need("A node without the learner", tuple(parts), hardware.host_bytes, "the node", True, can_refuse=False)


def _largest(least: int, most: int, peak: Callable[[int], float], limit: float) -> int:
    """Returns the most tokens whose peak is within the limit, and never fewer than `least`."""
    counts = range(least, most + 1, _TOKEN_STEP)
    return counts[max(bisect_right(counts, limit, key=peak) - 1, 0)]


def _rank_parts(rank: RankMemory, overhead: float) -> tuple[Part, ...]:
    return (
        Part("weights and their state", rank.state),
        Part("activations and gathered weights", rank.working, _TRACED),
        Part("CUDA and NCCL", overhead, _ALLOWANCE),
    )


def _engine_bytes(config: Config, shapes: RunShapes, gpu_bytes: float) -> float:
    """Returns what an engine takes of each GPU. With a stated cache, vLLM still wants its share to be free."""
    share = config.generator.gpu_memory_utilization * gpu_bytes
    cache = config.generator.engine_init_kwargs.kv_cache_memory_bytes
    if not cache:
        return share
    return max(share, cache + sum(part.size for part in _engine_parts(engine_setup(config, shapes))[:-1]))


def _engine_parts(setup: EngineSetup) -> tuple[Part, ...]:
    memory = engine_memory(setup)
    return (
        Part("weights", memory.weights),
        Part("activations", memory.activations, _UNTRACED),
        Part("CUDA", _CONTEXT_BYTES, _ALLOWANCE),
        Part("the KV cache of one window", memory.window),
    )


def kv_cache_bytes(config: Config, shapes: RunShapes, gpu_bytes: float) -> float:
    """Returns the KV cache that an engine gets on each of its GPUs."""
    others = sum(part.size for part in _engine_parts(engine_setup(config, shapes))[:-1])
    stated = config.generator.engine_init_kwargs.kv_cache_memory_bytes
    return stated or max(config.generator.gpu_memory_utilization * gpu_bytes - others, 0)


def _policy_engine(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Iterator[Need]:
    generator = config.generator
    gpu_bytes = hardware.gpu_bytes
    weights, _, context, window = parts = _engine_parts(engine_setup(config, shapes))
    if (generator.engine_init_kwargs.model_extra or {}).get("cpu_offload_gb"):
        gpu_bytes = None  # vLLM decides which weights leave
    if stated := generator.engine_init_kwargs.kv_cache_memory_bytes:
        yield Need("An engine", (*parts[:-1], Part("the KV cache", stated)), gpu_bytes)
        yield Need("One window", (window,), stated, "kv_cache_memory_bytes", is_shown=False)
    else:
        share = generator.gpu_memory_utilization
        yield Need("An engine", parts, gpu_bytes and share * gpu_bytes, "its share of a GPU")
    uses_nccl = generator.weight_sync_backend == "nccl" and not (hardware.shares_gpus or shapes.adapter_parameters)
    if roles.learner and gpu_bytes and uses_nccl:
        # The engine pauses for a sync, so the buffers can take the activations' place.
        held = weights.size + context.size + kv_cache_bytes(config, shapes, gpu_bytes)
        buffers = Part("buffers", SYNC_BUFFER_BYTES + 2 * largest_tensor(shapes.policy), _UNTRACED)
        yield Need("An engine during a sync", (Part("weights and cache", held), buffers), gpu_bytes, is_shown=False)


def _scorers(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Iterator[Need]:
    """Yields the needs of the models that have GPUs of their own: a reference, teachers and a reward model."""
    gpu_bytes = hardware.gpu_bytes
    window = window_of(config, shapes)
    if roles.reference:
        tokens = pass_limits(config.trainer, window).forward_tokens
        rank = rank_memory(reference_setup(config, roles, shapes), tokens)
        yield Need("A rank of the reference", _rank_parts(rank, _CONTEXT_BYTES + _COLLECTIVES_BYTES), gpu_bytes)
    for role in roles.teachers:
        if role.engines and (shape := shapes.teachers.get(role.name)):
            parts = _engine_parts(teacher_setup(role.teacher, shape, window))
            share = gpu_bytes and role.teacher.gpu_memory_utilization * gpu_bytes
            yield Need(f"An engine of the teacher ({role.name})", parts, share, "its share of a GPU")
    if roles.reward_model_gpus and shapes.reward:
        tokens = min(window, shapes.reward.positions or window)
        setup = EngineSetup(replace(shapes.reward, is_tied=True), window=0, batched_tokens=tokens, sequences=0)
        yield Need("The reward model", _engine_parts(setup)[:-1], gpu_bytes)

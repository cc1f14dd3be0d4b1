"""Finds overrides under which a job fits, by trying them in the forecast."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from skyrl_core.config.schema import Config
from skyrl_core.config.validation import ENGINE, problems
from skyrl_core.memory.shape import Attention, ModelShape
from skyrl_core.placement.forecast import Forecast, Hardware, forecast
from skyrl_core.placement.roles import Roles, training_roles
from skyrl_core.placement.setups import window_of
from skyrl_core.placement.shapes import RunShapes

Overrides = dict[str, bool | int | float | None]

_POLICY = "trainer.policy"
_ENGINE_SHARE = "generator.gpu_memory_utilization"
_NODES = "trainer.placement.policy_num_nodes"
_WINDOW = f"{ENGINE}.max_model_len"
_LAST_RESORTS = {_NODES, _WINDOW}
_MIN_WINDOW = 1024
_MAX_NODES = 512


def find_remedy(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Overrides | None:
    """Returns valid overrides with which everything is predicted to fit, or None if none that were tried do.

    Advice should not be a close call, so it first asks for room for the prediction's error too.
    """
    search = partial(_search, config, roles, shapes, hardware)
    safe = search(lambda found: found.excess_at_worst)
    if safe and not safe.keys() & _LAST_RESORTS:
        return safe
    close = search(lambda found: found.excess)
    return close if close and (not safe or close.keys() & _LAST_RESORTS < safe.keys() & _LAST_RESORTS) else safe


def _search(
    config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware, measure: Callable[[Forecast], float]
) -> Overrides | None:
    """Takes changes in the order of what they cost a run until nothing is missing, and drops those not needed."""

    def excess(changes: list[Overrides]) -> float:
        changed = _changed(config, _merged(changes))
        if changed is None or not _divides(changed, roles, shapes):
            return math.inf
        return measure(forecast(changed, _changed_roles(roles, changed), shapes, hardware))

    taken: list[Overrides] = []
    missing = excess(taken)
    for change in _changes(config, roles, shapes, hardware):
        if not missing:
            break
        current = {key: _value(config, key) for key in change} | _merged(taken)
        if change.items() <= current.items():
            continue
        if (left := excess([*taken, change])) <= missing and left < math.inf:
            taken.append(change)
            missing = left
    if missing:
        return None
    for change in reversed(list(taken)):
        rest = [other for other in taken if other is not change]
        if not excess(rest):
            taken = rest
    return {key: value for key, value in _merged(taken).items() if value != _value(config, key)}


def as_arguments(overrides: Overrides) -> str:
    """Writes overrides as on a command line."""
    return " ".join(f"{key}={'null' if value is None else str(value).lower()}" for key, value in overrides.items())


def _changes(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> Iterator[Overrides]:
    """Yields first what costs only speed, then what needs more nodes, and last what changes the episodes."""
    if roles.learner:
        yield from _cheap_for_learner(config, roles)
    if roles.local_engines:
        yield from _for_engines(config, roles, hardware)
    if config.teacher.place == "engines":
        yield {"teacher.gpu_memory_utilization": max(config.teacher.gpu_memory_utilization, 0.9)}
    if roles.learner:
        yield from _dear_for_learner(config, roles, hardware)
    if not hardware.is_running and config.teacher.place == "engines":
        for size in _doubled(config.teacher.inference_engine_tensor_parallel_size, max(roles.ranks_per_node, 1)):
            yield {"teacher.inference_engine_tensor_parallel_size": size}
    window = window_of(config, shapes)
    while (window := window // 2) >= _MIN_WINDOW:
        yield {_WINDOW: window}


def _frozen_sections(config: Config, roles: Roles) -> list[str]:
    assert roles.learner
    sections = ["trainer.ref"] if roles.learner.holds_reference or roles.reference else []
    return [*sections, "teacher"] if config.teacher.place == "learner" else sections


def _cheap_for_learner(config: Config, roles: Roles) -> Iterator[Overrides]:
    yield {"trainer.chunked_logits": True}
    yield {"trainer.max_micro_batch_tokens": None}
    yield {"trainer.micro_train_batch_size_per_gpu": 1}
    yield {"trainer.micro_forward_batch_size_per_gpu": 1}
    yield {"trainer.selective_checkpointing": False}
    yield {"trainer.gradient_checkpointing": True}
    for section in [_POLICY, *_frozen_sections(config, roles)]:
        yield {f"{section}.fsdp_config.reshard_after_forward": True}
        yield {f"{section}.fsdp_config.fsdp_size": -1}


def _for_engines(config: Config, roles: Roles, hardware: Hardware) -> Iterator[Overrides]:
    generator = config.generator
    yield {"generator.enable_chunked_prefill": True}
    yield {"generator.max_num_batched_tokens": min(generator.max_num_batched_tokens, 8192)}
    yield {"generator.max_num_seqs": min(generator.max_num_seqs, 256)}
    yield {f"{ENGINE}.kv_cache_memory_bytes": None}
    shares = [tenths / 10 for tenths in range(1, 10)] if hardware.shares_gpus else [0.9]
    for share in sorted(shares, key=lambda share: abs(share - generator.gpu_memory_utilization)):
        yield {_ENGINE_SHARE: share}
    # Fewer and larger engines, on the same GPUs. Only the ranks' nodes are known to have room for one.
    for factor in _doubled(1, roles.ranks_per_node // roles.engine_size):
        if not roles.local_engines % factor and not roles.ranks_per_node % (factor * roles.engine_size):
            size = factor * generator.inference_engine_tensor_parallel_size
            yield {
                "generator.inference_engine_tensor_parallel_size": size,
                "generator.num_inference_engines": roles.local_engines // factor,
            }


def _dear_for_learner(config: Config, roles: Roles, hardware: Hardware) -> Iterator[Overrides]:
    sequence_size = config.trainer.policy.sequence_parallel_size
    for size in _doubled(sequence_size, roles.ranks_per_node):
        yield {f"{_POLICY}.sequence_parallel_size": size, "trainer.use_sample_packing": True}
    for section in [*_frozen_sections(config, roles), _POLICY]:
        yield {f"{section}.fsdp_config.cpu_offload": True}
    yield {f"{_POLICY}.fsdp_config.cpu_offload": False}
    if not hardware.is_running:
        for nodes in _doubled(roles.learner_nodes, _MAX_NODES):
            yield {_NODES: nodes}


def _doubled(start: int, most: int) -> Iterator[int]:
    while (start := 2 * start) <= most:
        yield start


def _merged(changes: list[Overrides]) -> Overrides:
    return {key: value for change in changes for key, value in change.items()}


def _value(config: Config, key: str) -> Any:
    value: Any = config
    for name in key.split("."):
        value = getattr(value, name)
    return value


def _changed(config: Config, overrides: Overrides) -> Config | None:
    """Returns the config with the overrides, or None if a command line with them would be refused."""
    changed = config.model_copy(deep=True)
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        setattr(_value(changed, section), name, value)
    return None if problems(changed) else changed


def _changed_roles(roles: Roles, config: Config) -> Roles:
    """Returns the same kinds of roles, in the sizes that this config gives them."""
    generator = config.generator
    learner = roles.learner and replace(roles.learner, nodes=config.trainer.placement.policy_num_nodes)
    engines = roles.engines and replace(
        roles.engines, count=generator.num_inference_engines, size=generator.engine_size
    )
    teachers = training_roles(config).teachers if roles.teachers else ()
    return replace(roles, learner=learner, engines=engines, teachers=teachers)


def _divides(config: Config, roles: Roles, shapes: RunShapes) -> bool:
    """Says whether the models' heads divide among the ranks of a row, and among the GPUs of an engine."""
    changed = _changed_roles(roles, config)
    teacher_sizes = {role.name: role.size for role in changed.teachers}
    on_engines = [(shapes.policy, changed.engine_size)] if changed.engine_size != roles.engine_size else []
    on_ranks = [shape for shape in (shapes.policy, shapes.reference, shapes.critic) if shape and roles.learner]
    for name, shape in shapes.teachers.items():
        if name in teacher_sizes:
            on_engines.append((shape, teacher_sizes[name]))
        else:
            on_ranks.append(shape)
    row_size = config.trainer.policy_mesh.ranks_per_row
    rows_divide = all(_splits(shape, row_size, in_engine=False) for shape in on_ranks)
    return rows_divide and all(_splits(shape, size, in_engine=True) for shape, size in on_engines)


def _splits(shape: ModelShape, size: int, *, in_engine: bool) -> bool:
    counts = []
    for mixer in {layer.mixer for layer in shape.layers}:
        if not isinstance(mixer, Attention):
            counts.append(mixer.key_heads if in_engine else mixer.value_heads)
        elif in_engine and size % mixer.key_heads:  # otherwise several GPUs hold a copy of each key head
            counts += [mixer.heads, mixer.key_heads]
        else:
            counts.append(mixer.heads)
    return size == 1 or (bool(counts) and not any(count % size for count in counts))

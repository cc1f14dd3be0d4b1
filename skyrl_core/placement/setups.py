"""Translates the config into the inputs of the memory formulas."""

from dataclasses import replace
from importlib.util import find_spec

from skyrl_core.config.distillation import teachers_of
from skyrl_core.config.learner_models import Optimizer, Policy, Reference
from skyrl_core.config.schema import Config
from skyrl_core.config.teacher import Teacher
from skyrl_core.kept_sets import MAX_LISTED
from skyrl_core.memory.engine import EngineSetup
from skyrl_core.memory.rank import HeldModel, RankSetup
from skyrl_core.memory.shape import ModelShape
from skyrl_core.placement.roles import Roles
from skyrl_core.placement.shapes import RunShapes

ADAPTERS_AT_ONCE = 4
"""Long replies keep older versions of an adapter alive. Requests for one more wait until one of those ends."""


def window_of(config: Config, shapes: RunShapes) -> int:
    """Returns the context window."""
    return config.generator.engine_init_kwargs.max_model_len or shapes.window


def rank_setup(config: Config, roles: Roles, shapes: RunShapes) -> RankSetup:
    """Describes a rank of the learner, with checkpointing that is selective only where the config insists."""
    learner = roles.learner
    assert learner
    trainer = config.trainer
    policy = _held(shapes.policy, config, trainer.policy)
    critic = _held(shapes.critic or shapes.policy, config, trainer.policy)
    frozen = [_held(shapes.reference or shapes.policy, config, trainer.ref)] if learner.holds_reference else []
    teachers = teachers_of(config) if shapes.teachers else {}
    for name, shape in shapes.teachers.items():
        if teachers[name].place == "learner":
            frozen.append(_held(shape, config, teachers[name].sharding))
    setup = RankSetup(
        policy=replace(
            policy, moments=_moments(trainer.policy.optimizer_config), adapter_parameters=shapes.adapter_parameters
        ),
        ranks=roles.ranks,
        critic=replace(critic, moments=_moments(trainer.critic.optimizer_config)) if learner.has_critic else None,
        frozen=tuple(frozen),
        checkpointing="full" if trainer.gradient_checkpointing else "none",
        chunks_logits=trainer.chunked_logits,
        logits_chunk_bytes=trainer.logits_chunk_bytes,
        sends_weights=roles.engines is not None and not shapes.adapter_parameters,
        gradient_copies=learner.gradient_copies,
        has_delta_kernel=find_spec("fla") is not None,
    )
    if trainer.gradient_checkpointing and trainer.selective_checkpointing is True:
        setup = replace(setup, checkpointing="selective")
    if not roles.rollout_workers:
        return setup
    algorithm = trainer.algorithm
    top_k = config.generator.sampling_params.top_k
    return replace(
        setup,
        kept_tokens=top_k if 0 < top_k <= MAX_LISTED else None,
        policy_scores=config.updates_per_step > 1 or learner.uses_reference or bool(config.teacher.place),
        regularised=algorithm.use_entropy_loss or (algorithm.use_kl_loss and learner.uses_reference),
    )


def reference_setup(config: Config, roles: Roles, shapes: RunShapes) -> RankSetup:
    """Describes a rank of a reference model that has GPUs of its own."""
    assert roles.reference
    trainer = config.trainer
    held = replace(_held(shapes.reference or shapes.policy, config, trainer.ref), mesh=trainer.mesh_of_reference_apart)
    return RankSetup(
        policy=None,
        ranks=roles.reference.nodes * roles.reference.ranks_per_node,
        frozen=(held,),
        chunks_logits=trainer.chunked_logits,
        logits_chunk_bytes=trainer.logits_chunk_bytes,
        has_delta_kernel=find_spec("fla") is not None,
    )


def _held(shape: ModelShape, config: Config, role: Policy | Reference) -> HeldModel:
    trainer = config.trainer
    return HeldModel(shape, trainer.mesh_of(role), trainer.offloads(role), role.fsdp_config.reshard_after_forward)


def _moments(optimizer: Optimizer) -> int:
    if optimizer.optimizer == "SGD":
        return int(bool(optimizer.optimizer_kwargs.get("momentum")))
    return 2 + bool(optimizer.optimizer_kwargs.get("amsgrad"))


def engine_setup(config: Config, shapes: RunShapes) -> EngineSetup:
    """Describes an engine of the policy on GPUs."""
    generator = config.generator
    window = window_of(config, shapes)
    number_bytes = 4 if generator.model_dtype == "float32" else 2
    batched_tokens = generator.max_num_batched_tokens
    return EngineSetup(
        shape=shapes.policy,
        window=window,
        size=generator.engine_size,
        number_bytes=number_bytes,
        weight_bytes=number_bytes,
        cached_number_bytes=_cached_number_bytes(generator.engine_init_kwargs.model_extra or {}, number_bytes),
        batched_tokens=batched_tokens if generator.enable_chunked_prefill else max(batched_tokens, window),
        sequences=generator.max_num_seqs,
        decode_context_size=config.engine_decode_context_size,
        adapter_parameters=shapes.adapter_parameters * ADAPTERS_AT_ONCE,
    )


def teacher_setup(teacher: Teacher, shape: ModelShape, window: int) -> EngineSetup:
    """Describes an engine of a teacher, which keeps quantised weights as they are."""
    arguments = teacher.engine_init_kwargs
    quantized_bytes = {None: shape.stored_bytes, "fp8": 1}.get(arguments.get("quantization"), 0.5)
    return EngineSetup(
        shape=shape,
        window=int(arguments.get("max_model_len") or window),
        size=teacher.inference_engine_tensor_parallel_size,
        weight_bytes=quantized_bytes,
        cached_number_bytes=_cached_number_bytes(arguments, 2),
    )


def _cached_number_bytes(arguments: dict[str, object], number_bytes: int) -> int:
    return 1 if "8" in str(arguments.get("kv_cache_dtype")) else number_bytes

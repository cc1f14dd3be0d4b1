"""Translates the config into the learner's settings, so that the learner need not know the config."""

from dataclasses import replace

from skyrl_core.algorithms.guards import ZClip
from skyrl_core.algorithms.losses import LossSettings
from skyrl_core.algorithms.returns import ReturnSettings
from skyrl_core.algorithms.token_terms import ReasoningCost
from skyrl_core.config.algorithm import WHITENED, WITHOUT_BASELINE, Algorithm
from skyrl_core.config.distillation import teachers_of
from skyrl_core.config.learner_models import Optimizer, Policy, Reference
from skyrl_core.config.schema import Config
from skyrl_core.config.trainer import Trainer
from skyrl_core.learner.critic import CriticSettings
from skyrl_core.learner.learner import LearnerSettings
from skyrl_core.learner.logprobs import HeadSettings
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.optimizers import OptimizerSettings
from skyrl_core.learner.packing import Form
from skyrl_core.learner.sharding import ModelSettings
from skyrl_core.models.source import ModelSource, has_plain_head, packs, shares_prefixes
from skyrl_core.scheduling.batch import Room, pass_limits

_CROSS_ENTROPY = LossSettings(name="cross_entropy", importance_cap=None)


def learner_settings(config: Config, model: ModelSource, device: str, room: Room | None = None) -> LearnerSettings:
    """Returns the settings of a learner rank, for reinforcement learning or, with `sft.enabled`, for fine-tuning."""
    supervised = supervised_settings(config, model, device, room)
    if config.sft.enabled:
        return supervised
    trainer = config.trainer
    reference = _model_settings(model.reference or model, trainer, trainer.ref)
    return replace(
        supervised,
        head=replace(supervised.head, temperature=config.generator.sampling_params.temperature),
        loss=loss_settings(trainer.algorithm),
        reference_is_apart=config.reference_is_apart,
        teachers=_teacher_settings(config, model),
        marks_reasoning=trainer.algorithm.marks_reasoning,
        reasoning_cost=_reasoning_cost(trainer.algorithm),
        update_epochs=trainer.update_epochs_per_batch,
        reference=reference if config.holds_reference else None,
        returns=return_settings(trainer.algorithm),
        critic=_critic_settings(trainer, model) if config.uses_critic else None,
        policy_replays=config.replays_routing,
        reference_replays=config.replays_routing and trainer.ref.fsdp_config.moe_router_replay,
    )


def supervised_settings(config: Config, model: ModelSource, device: str, room: Room | None = None) -> LearnerSettings:
    """The policy alone, with one update a batch on the cross-entropy. Of `trainer.algorithm`, only `z_clip` acts."""
    trainer = config.trainer
    policy = trainer.policy
    limits = pass_limits(trainer, model.context_window, room)
    return LearnerSettings(
        policy=_model_settings(model, trainer, policy),
        device=device,
        head=HeadSettings(chunk_bytes=trainer.logits_chunk_bytes, is_linear=has_plain_head(config, model)),
        form=_batch_form(config, model),
        loss=_CROSS_ENTROPY,
        optimizer=optimizer_settings(policy.optimizer_config, _z_clip(trainer.algorithm)),
        gradient_checkpointing=trainer.gradient_checkpointing,
        selective_checkpointing=trainer.selective_checkpointing is True or bool(room and room.is_selective),
        compile_layers=device == "cuda" if trainer.compile_layers == "auto" else trainer.compile_layers,
        attention_kernel=trainer.attention_kernel,
        timeout_sec=trainer.timeouts.collective_sec,
        forward_batch_size=trainer.micro_forward_batch_size_per_gpu,
        max_tokens=limits.tokens,
        max_forward_tokens=limits.forward_tokens,
        lora=_lora_settings(trainer, model) if config.uses_lora else None,
    )


def _batch_form(config: Config, model: ModelSource) -> Form:
    if not packs(config, model):
        return "padded"
    return "tree" if shares_prefixes(config, model) else "packed"


def _model_settings(source: ModelSource, trainer: Trainer, role: Policy | Reference) -> ModelSettings:
    return ModelSettings(
        folder=source.folder,
        config_overrides=source.config_overrides,
        mesh=trainer.mesh_of(role),
        reshard_after_forward=role.fsdp_config.reshard_after_forward,
        cpu_offload=trainer.offloads(role),
        grouped_experts=role.fsdp_config.moe_grouped_gemm,
    )


def _lora_settings(trainer: Trainer, model: ModelSource) -> LoraSettings:
    lora = trainer.policy.model.lora
    return LoraSettings(
        rank=lora.rank,
        alpha=lora.alpha,
        targets=model.lora_targets,
        seed=trainer.seed,
        base_name=trainer.policy.model.path,
    )


def _critic_settings(trainer: Trainer, model: ModelSource) -> CriticSettings:
    return CriticSettings(
        model=_model_settings(model.critic or model, trainer, trainer.policy),
        optimizer=optimizer_settings(trainer.critic.optimizer_config),
        value_clip=trainer.algorithm.value_clip,
    )


def reference_settings(config: Config, model: ModelSource, device: str) -> LearnerSettings:
    """Returns the settings of a rank of a reference model that has GPUs of its own."""
    trainer = config.trainer
    reference = _model_settings(model.reference or model, trainer, trainer.ref)
    reference = replace(reference, mesh=trainer.mesh_of_reference_apart)
    return replace(learner_settings(config, model, device), reference=reference)


def _teacher_settings(config: Config, model: ModelSource) -> dict[str, ModelSettings | None]:
    return {
        name: _model_settings(model.teachers[name], config.trainer, teacher.sharding)
        if name in model.teachers
        else None
        for name, teacher in teachers_of(config).items()
    }


def _reasoning_cost(algorithm: Algorithm) -> ReasoningCost | None:
    if not algorithm.think_token_cost:
        return None
    return ReasoningCost(per_token=algorithm.think_token_cost, max_per_turn=algorithm.think_max_cost_per_turn)


def _z_clip(algorithm: Algorithm) -> ZClip | None:
    given = algorithm.z_clip
    if not given.enabled:
        return None
    return ZClip(warmup_steps=given.warmup_steps, alpha=given.alpha, z_thresh=given.z_thresh)


def optimizer_settings(given: Optimizer, z_clip: ZClip | None = None) -> OptimizerSettings:
    """Translates an `optimizer_config`. The learning rate is left out, because each step brings its own."""
    return OptimizerSettings(
        name=given.optimizer,
        betas=(given.adam_betas[0], given.adam_betas[1]),
        weight_decay=given.weight_decay,
        max_grad_norm=given.max_grad_norm,
        kwargs=given.optimizer_kwargs,
        z_clip=z_clip,
    )


def loss_settings(algorithm: Algorithm) -> LossSettings:
    """Returns the policy loss and its regularisers. One that is turned off has the coefficient 0."""
    return LossSettings(
        name=algorithm.policy_loss_type,
        clip_low=algorithm.eps_clip_low,
        clip_high=algorithm.eps_clip_high,
        dual_clip=algorithm.clip_ratio_c,
        cispo_range=(algorithm.cispo_min_ratio, algorithm.cispo_max_ratio),
        clip_reference=algorithm.clip_reference,
        importance_cap=algorithm.tis_imp_ratio_cap if algorithm.use_tis else None,
        kl_coefficient=algorithm.kl_loss_coef if algorithm.use_kl_loss else 0.0,
        entropy_coefficient=algorithm.entropy_loss_coef if algorithm.use_entropy_loss else 0.0,
        kwargs=algorithm.loss_kwargs,
        reasoning_weight=algorithm.think_token_weight,
    )


def return_settings(algorithm: Algorithm) -> ReturnSettings | None:
    """Returns how the ranks compute an advantage for each token, or None where an episode's advantage is final."""
    if not algorithm.has_returns:
        return None
    return ReturnSettings(
        gamma=algorithm.gamma if algorithm.advantage_estimator in WITHOUT_BASELINE else 1.0,
        lambd=algorithm.lambd,
        whitens=algorithm.advantage_estimator in WHITENED,
        norm_by_std=algorithm.whitening_norm_by_std,
        kl_coefficient=algorithm.kl_loss_coef if algorithm.kl_in_reward else 0.0,
        kl_estimator=algorithm.kl_estimator_type,
        kl_target=algorithm.kl_ctrl.kl_target if algorithm.kl_ctrl.type == "adaptive" else None,
        kl_horizon=algorithm.kl_ctrl.horizon,
    )

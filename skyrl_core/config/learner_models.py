"""The settings of the models that the learner holds: `trainer.policy`, `trainer.ref` and `trainer.critic`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skyrl_core.config import megatron
from skyrl_core.config.base import Section
from skyrl_core.config.conditions import (
    NEEDS_GPU,
    NOT_IN_FINE_TUNING,
)
from skyrl_core.config.markers import (
    NeverUsed,
    Switch,
    UnusedEntries,
    UnusedIf,
)

Beta = Annotated[float, Field(ge=0, lt=1)]

_NOT_FOR_SGD = UnusedIf("SGD has no betas", lambda run: run.section.optimizer == "SGD", when="the optimiser is SGD")
_NEEDS_SEPARATE_REFERENCE = UnusedIf(
    "the reference is the policy without its adapter",
    lambda run: run.config.uses_reference and not (run.config.holds_reference or run.config.reference_is_apart),
)
_NEEDS_RECORDED_ROUTING = UnusedIf(
    "the policy does not replay, so no routing is recorded",
    lambda run: run.section.moe_router_replay and not run.config.replays_routing,
    when="it is set for the reference but not for the policy",
)
_FOR_MEGATRON = UnusedIf("trainer.strategy is not megatron", lambda run: run.config.trainer.strategy != "megatron")
_NOT_FOR_MEGATRON = UnusedIf(
    "megatron_config gives the layout",
    lambda run: run.config.trainer.strategy == "megatron",
    when="trainer.strategy is megatron",
)
_TUNES_MEGATRON = UnusedEntries("Megatron itself does not run", used=megatron.TRANSLATED)
_TUNES_REFERENCE = UnusedEntries("the reference runs the policy's rows", used=(megatron.EXPERTS,))
_NO_RING = NeverUsed("context parallelism exchanges heads between the ranks, and has no ring")


class Model(Section):
    """Where a model's weights come from."""

    path: str | None = None
    """The model is this Hugging Face id, or a folder in that format. The reference and critic default to the policy."""


class Lora(Section):
    """The low-rank adapter that is trained in place of the whole model."""

    rank: Annotated[int, Field(ge=0, le=512), Switch("the LoRA rank is 0")] = 0
    """Above 0, only a LoRA adapter of this rank is trained."""
    alpha: PositiveFloat = 16
    """The LoRA adapter's output is scaled by `alpha` / `rank`."""
    target_modules: str | list[str] = "all-linear"
    """LoRA adapts the linear layers with these last names, such as `q_proj`. `all-linear` means all that it can."""
    export: Literal["merged", "adapter"] = "merged"
    """A LoRA run exports a whole `merged` model, or only the `adapter` in PEFT's format."""


class PolicyModel(Model):
    """The model that is trained, and its adapter if it has one."""

    lora: Lora = Lora()


class Optimizer(Section):
    """An optimiser and the schedule of its learning rate."""

    lr: NonNegativeFloat = 1e-6
    """The policy's learning rate peaks at this value."""
    num_warmup_steps: NonNegativeInt = 0
    """The warm-up lasts this many steps, and its step t trains at t / `num_warmup_steps` of the peak learning rate."""
    scheduler: Literal["constant_with_warmup", "constant", "linear", "cosine"] = "constant_with_warmup"
    """After the warm-up the learning rate stays, or falls (`linear`, `cosine`) to reach 0 one step past the last."""
    optimizer: Literal["AdamW", "Adam", "NAdam", "RAdam", "SGD", "Muon"] = "AdamW"
    """The optimiser is this class of `torch.optim`. Muon takes the layers' matrices, and leaves the rest to AdamW."""
    optimizer_kwargs: dict[str, Any] = {}
    """The optimiser gets these further arguments, such as `momentum` or `eps`."""
    weight_decay: NonNegativeFloat = 0.01
    """The weight decay is applied as the optimiser defines it, so it is decoupled for AdamW and Muon."""
    adam_betas: Annotated[list[Beta], Field(min_length=2, max_length=2), _NOT_FOR_SGD] = [0.9, 0.999]
    """The two moments of Adam and its variants decay at these rates."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient's global norm is clipped to this."""


class Fsdp(Section):
    """How FSDP2 shards a model over the learner's ranks."""

    cpu_offload: Annotated[bool, NEEDS_GPU] = False
    """The model's weights, and any gradients and optimiser state, are kept in host memory."""
    reshard_after_forward: bool = True
    """A layer's gathered weights are freed after its forward pass."""
    fsdp_size: Annotated[int, _NOT_FOR_MEGATRON] = -1
    """This many ranks, times the context, tensor and expert sizes, [share](models.md#parallelism) one model.

    With -1 all ranks do. Fewer than all gives hybrid sharding (HSDP).
    """
    context_parallel_size: Annotated[PositiveInt, _NOT_FOR_MEGATRON] = 1
    """This many of the policy's ranks divide each micro-batch's tokens.

    For a reference or a teacher, the number only counts towards its shards.
    """
    cp_style: Annotated[str, _NO_RING] = "ring_sdpa"
    cp_rotate_method: Annotated[str, _NO_RING] = "allgather"
    expert_model_parallel_size: Annotated[PositiveInt, _NOT_FOR_MEGATRON] = 1
    """This many ranks divide each layer's experts. The number must divide the experts."""
    moe_router_replay: Annotated[bool, NOT_IN_FINE_TUNING, _NEEDS_RECORDED_ROUTING] = False
    """The model sends each token to [the experts that the engine chose](models.md#router-replay) for it.

    It is refused for a teacher, which chooses its own experts.
    """
    moe_grouped_gemm: bool = True
    """A layer's experts run in one grouped matrix product. Otherwise they run one after another, which is slower."""
    ep_comm_backend: Annotated[str, NeverUsed("tokens always reach their experts by torch's all-to-all")] = "torch"
    wrap_policy: Annotated[dict[str, Any], NeverUsed("each decoder layer is always a unit of FSDP")] = {}


class Policy(Section):
    """The model that is trained, with its optimiser and its parallelism."""

    model: PolicyModel = PolicyModel()
    optimizer_config: Optimizer = Optimizer()
    sequence_parallel_size: PositiveInt = 1
    """This many ranks divide each micro-batch's tokens (Ulysses), for the reference too.

    It is `context_parallel_size`, but does not count towards the shards. The number must divide the attention heads.
    """
    tensor_parallel_size: Annotated[PositiveInt, _NOT_FOR_MEGATRON] = 1
    """This many ranks divide the matrices of attention and dense MLPs, for the reference and the critic too."""
    fsdp_config: Fsdp = Fsdp()
    megatron_config: Annotated[dict[str, Any], _FOR_MEGATRON, _TUNES_MEGATRON] = {}
    """With `strategy=megatron`, these parallel sizes are [translated](models.md#megatron-recipes)."""


class Reference(Section):
    """The frozen model that the KL term measures against."""

    model: Model = Model()
    fsdp_config: Annotated[Fsdp, _NEEDS_SEPARATE_REFERENCE] = Fsdp()
    megatron_config: Annotated[dict[str, Any], _FOR_MEGATRON, _TUNES_REFERENCE] = {}
    """With `strategy=megatron`, this gives the reference's expert size."""


class CriticOptimizer(Optimizer):
    """The critic's optimiser, whose default rate is higher than the policy's."""

    lr: NonNegativeFloat = 5e-6
    """The critic's learning rate peaks at this value."""


class Critic(Section):
    """The value model that `gae` trains beside the policy."""

    model: Model = Model()
    optimizer_config: CriticOptimizer = CriticOptimizer()

"""The `trainer.algorithm` settings."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from skyrl_core.config.base import Fraction, Section, Share
from skyrl_core.config.conditions import ALSO_IN_FINE_TUNING, NEEDS_REFERENCE, TOKEN_TERMS_NEED_NO_SWITCH
from skyrl_core.config.markers import NeverUsed, RefusedIf, Switch, UnusedIf, needs

WITHOUT_BASELINE = ("reinforce", "gae")
WHITENED = ("reinforce_baseline", *WITHOUT_BASELINE)
ESTIMATORS = ("rloo_n", "grpo", "group_norm", "dr_grpo", "rloo", *WHITENED)
LOSSES = ("regular", "dual_clip", "gspo", "cispo", "importance_sampling")


def for_estimators(*names: str) -> UnusedIf:
    """Returns the marker of a key that only these estimators read."""
    return UnusedIf(
        f"the estimator is not {' or '.join(names)}",
        lambda run: run.config.trainer.algorithm.advantage_estimator not in names,
    )


def _for_losses(*names: str) -> UnusedIf:
    """Returns the marker of a key that only these built-in losses read. A user's own loss may read any."""
    others = set(LOSSES) - set(names)
    return UnusedIf(
        f"the loss is not {' or '.join(names)}",
        lambda run: run.section.policy_loss_type in others,
        when=f"the loss is a built-in one other than {' or '.join(names)}",
    )


_FOR_CLIPPED_LOSSES = _for_losses("regular", "dual_clip", "gspo")
_NEEDS_MOVING_RATIO = UnusedIf(
    "with one update per batch, the ratio to the learner is 1 and the clip is idle",
    lambda run: run.section.clip_reference == "learner" and run.config.updates_per_step == 1,
    when="a step has one update and clip_reference is learner",
)
_NEEDS_SEVERAL_UPDATES = UnusedIf(
    "with one update per batch, no value has moved yet",
    lambda run: run.config.updates_per_step == 1,
    when="a step has one update",
)
_NEEDS_LEARNER_AS_REFERENCE = UnusedIf(
    "the ratio to the sampler already corrects stale data",
    lambda run: run.section.clip_reference == "sampler",
    when="clip_reference is sampler",
)
_NEEDS_KL_IN_REWARD = needs("kl_in_reward", "there is no KL in the reward")
_NEEDS_ADAPTIVE_KL = UnusedIf("the KL's weight is fixed", lambda run: run.section.type == "fixed")
_NEEDS_STALENESS = UnusedIf("no group is ever stale", lambda run: not run.config.max_staleness)
# Of the KL term's switch and its weight, the one that asks for the term in vain is reported.
_NEEDS_KL_WEIGHT = UnusedIf(
    NEEDS_REFERENCE.reason,
    lambda run: run.section.use_kl_loss and not run.config.uses_reference,
    when="kl_loss_coef is 0",
)
_NEEDS_KL_SWITCH = UnusedIf(
    NEEDS_REFERENCE.reason,
    lambda run: not run.section.use_kl_loss and not run.config.uses_reference,
    when="use_kl_loss and use_kl_in_reward are off",
)
_ONLY_FOR_OWN_ESTIMATOR = RefusedIf(
    "a built-in estimator takes no keyword arguments",
    lambda run: run.section.advantage_estimator in ESTIMATORS,
    when="the estimator is a built-in one",
)
_ONLY_FOR_OWN_LOSS = RefusedIf(
    "a built-in loss takes no keyword arguments",
    lambda run: run.section.policy_loss_type in LOSSES,
    when="the loss is a built-in one",
)
_ONLY_FOR_TOKEN_ESTIMATOR = RefusedIf("there is no token_estimator", lambda run: not run.section.token_estimator)
_NEEDS_TEACHER = UnusedIf("there is no teacher", lambda run: run.config.teacher.place is None)
_NEEDS_REWARD = UnusedIf(
    "the teacher replaces the reward",
    lambda run: run.config.trainer.algorithm.ignores_reward,
    when="distillation.reward_mode is replace",
)


def _without_shaping_suffix(estimator: str) -> str:
    """The recipes' `rloo_n_pbs` is `rloo_n` plus the terms for single tokens, which any estimator gets here."""
    return "rloo_n" if estimator == "rloo_n_pbs" else estimator


class DynamicFiltering(Section):
    """The filter that replaces groups whose task is too easy or too hard."""

    enabled: Annotated[bool, Switch("dynamic_filtering is off")] = False
    """A group is replaced by another task's unless its mean reward, before penalties, is between `low` and `high`."""
    low: float = 0.0
    """Dynamic filtering keeps only groups whose mean reward is strictly above this."""
    high: float = 1.0
    """Dynamic filtering keeps only groups whose mean reward is strictly below this."""
    max_batches: PositiveInt = 30
    """The run stops when this many batches' worth of groups in a row were filtered."""


class KlControl(Section):
    """The controller of the weight that the KL has in the reward."""

    type: Literal["fixed", "adaptive"] = "fixed"
    """`adaptive` moves the weight of the KL in the reward, starting from `kl_loss_coef`."""
    kl_target: Annotated[PositiveFloat, _NEEDS_ADAPTIVE_KL] = 0.1
    """The adaptive KL controller aims at this mean KL estimate for a token."""
    horizon: Annotated[PositiveInt, _NEEDS_ADAPTIVE_KL] = 10000
    """The adaptive KL weight changes by at most a fifth over this many episodes."""


class ZClip(Section):
    """Gradient clipping by the z-score of the gradient's norm."""

    enabled: Annotated[bool, Switch("z_clip is off")] = False
    """Z-clipping also clips a gradient whose norm is an outlier among the recent ones."""
    warmup_steps: PositiveInt = 3
    """Z-clipping only measures the gradient's norm during this many first updates."""
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.97
    """The running mean and variance of the gradient's norm decay by this factor."""
    z_thresh: PositiveFloat = 2.5
    """A gradient's norm is an outlier if it is more than this many standard deviations above the mean."""


class StaleClip(Section):
    """The damping of the learning rate on stale batches."""

    enabled: Annotated[bool, Switch("stale_clip is off")] = False
    """The stale clip lowers the learning rate for a batch in which every group is stale, once the entropy is low."""
    alpha: PositiveFloat = 0.3
    """Each step of the freshest group's staleness takes this share off the learning rate."""
    min_lr_scale: Fraction = 0.1
    """The stale clip always leaves this share of the learning rate."""
    entropy_threshold: PositiveFloat = 0.15
    """The stale clip acts while the mean of `policy/entropy` is below this."""
    entropy_window: PositiveInt = 10
    """The stale clip takes the mean of `policy/entropy` over this many earlier steps."""


class Distillation(Section):
    """What a teacher adds to each sampled token's advantage."""

    coefficient: NonNegativeFloat = 1.0
    """A token's advantage gains this times the [teacher's](algorithms.md#distillation) logprob minus the policy's."""
    reward_mode: Literal["add", "replace"] = "add"
    """The teacher's term is added to the advantage of the task's reward (`add`), or is all there is (`replace`)."""
    advantage_clip: PositiveFloat | None = None
    """The teacher's term of each token is clipped to plus or minus this."""


class Algorithm(Section):
    """How rewards become advantages, and advantages a loss."""

    advantage_estimator: Annotated[str, AfterValidator(_without_shaping_suffix), _NEEDS_REWARD] = "grpo"
    """The estimator turns rewards into advantages. Name [a built-in one](algorithms.md), or `module:function`."""
    estimator_kwargs: Annotated[dict[str, Any], _ONLY_FOR_OWN_ESTIMATOR] = {}
    """[An estimator of your own](extending.md#an-estimator) gets these keyword arguments."""
    token_estimator: str | None = None
    """This `module:function` gives [each turn or token](algorithms.md#token-rewards) of an episode an advantage."""
    token_estimator_kwargs: Annotated[dict[str, Any], _ONLY_FOR_TOKEN_ESTIMATOR] = {}
    """[A token estimator](algorithms.md#token-estimators) gets these keyword arguments."""
    distillation: Annotated[Distillation, _NEEDS_TEACHER] = Distillation()
    think_token_weight: NonNegativeFloat = 1.0
    """The policy loss of [a token of reasoning](algorithms.md#reasoning) is multiplied by this."""
    think_token_cost: NonNegativeFloat = 0.0
    """Each token of reasoning has this taken off its own advantage."""
    think_max_cost_per_turn: Annotated[PositiveFloat, needs("think_token_cost", "think_token_cost is 0")] = 0.05
    """The reasoning of one turn costs at most this much, spread evenly over its tokens."""
    enable_token_reward_channel: Annotated[bool, TOKEN_TERMS_NEED_NO_SWITCH] = False
    grpo_norm_by_std: Annotated[bool, for_estimators("grpo"), _NEEDS_REWARD] = True
    """`grpo` divides advantages by the standard deviation of the group's rewards."""
    rloo_n_min_group_size: Annotated[int, Field(ge=2), for_estimators("rloo_n"), _NEEDS_REWARD] = 4
    """Under `rloo_n`, a group with fewer unmasked episodes than this gets zero advantages."""
    rloo_n_filter_zero_reward_groups: Annotated[bool, NeverUsed("equal rewards always give zero advantages")] = True
    reward_clip: Annotated[PositiveFloat | None, _NEEDS_REWARD] = None
    """An episode's reward is clipped to plus or minus this, after its group's baseline is taken off."""
    gamma: Annotated[Share, for_estimators(*WITHOUT_BASELINE)] = 1.0
    """`reinforce` and `gae` discount the reward by this factor for each sampled token."""
    lambd: Annotated[Share, for_estimators("gae")] = 1.0
    """`gae` uses this lambda, which trades the critic's bias against the reward's variance."""
    whitening_norm_by_std: Annotated[bool, for_estimators(*WHITENED)] = True
    """`reinforce`, `reinforce_baseline` and `gae` divide by the batch's standard deviation, and do not only centre."""
    value_clip: Annotated[PositiveFloat | None, for_estimators("gae"), _NEEDS_SEVERAL_UPDATES] = 0.2
    """The critic gains nothing by moving a value further than this within a step."""
    dynamic_filtering: DynamicFiltering = DynamicFiltering()
    policy_loss_type: str = "regular"
    """The loss is `regular`, `dual_clip`, `gspo`, `cispo`, `importance_sampling`, or your own as `module:function`."""
    loss_kwargs: Annotated[dict[str, Any], _ONLY_FOR_OWN_LOSS] = {}
    """[A loss of your own](extending.md#a-loss) gets these keyword arguments."""
    loss_reduction: Literal[
        "token_mean", "sequence_mean", "seq_mean_token_sum_norm", "seq_mean_token_sum_norm_global"
    ] = "token_mean"
    """This [reduction](architecture.md#the-objective) weights the token losses over the whole batch.

    It is `token_mean`, `sequence_mean`, `seq_mean_token_sum_norm` or `seq_mean_token_sum_norm_global`.
    """
    eps_clip_low: Annotated[Share, _FOR_CLIPPED_LOSSES, _NEEDS_MOVING_RATIO] = 0.2
    """A token's probability ratio is clipped below at 1 minus this."""
    eps_clip_high: Annotated[NonNegativeFloat, _FOR_CLIPPED_LOSSES, _NEEDS_MOVING_RATIO] = 0.2
    """A token's probability ratio is clipped above at 1 plus this."""
    clip_ratio_c: Annotated[float, Field(gt=1), _for_losses("dual_clip"), _NEEDS_MOVING_RATIO] = 3.0
    """Under `dual_clip`, the ratio of a token with a negative advantage is also clipped at this."""
    cispo_min_ratio: Annotated[Share, _for_losses("cispo"), _NEEDS_MOVING_RATIO] = 0.0
    """`cispo` weighs a token by its probability ratio, but by at least this."""
    cispo_max_ratio: Annotated[float, Field(ge=1), _for_losses("cispo"), _NEEDS_MOVING_RATIO] = 4.0
    """`cispo` weighs a token by its probability ratio, but by at most this."""
    clip_reference: Literal["learner", "sampler"] = "learner"
    """With `learner`, the probability ratio is taken against the learner's logprob at the start of the step.

    With `sampler`, it is taken against that of the engine which sampled the token.
    """
    use_tis: Annotated[bool, _NEEDS_LEARNER_AS_REFERENCE] = True
    """Truncated importance sampling weights each token by the learner's probability over the engine's."""
    tis_imp_ratio_cap: Annotated[PositiveFloat, _NEEDS_LEARNER_AS_REFERENCE, needs("use_tis")] = 2.0
    """The importance weight of `use_tis` is truncated at this."""
    use_kl_loss: Annotated[bool, _NEEDS_KL_WEIGHT] = True
    """The loss includes the k3 estimate of the KL divergence from the reference model, as a mean over episodes."""
    kl_loss_coef: Annotated[NonNegativeFloat, _NEEDS_KL_SWITCH] = 0.001
    """The KL term has this weight, in the loss or in the reward. At 0, no reference model is built."""
    use_entropy_loss: bool = False
    """The mean entropy of the trained tokens is subtracted from the loss."""
    entropy_loss_coef: Annotated[NonNegativeFloat, needs("use_entropy_loss")] = 0.01
    """The entropy term has this weight in the loss."""
    use_kl_in_reward: bool = False
    """Each token's KL estimate is taken off its reward, weighted by `kl_loss_coef`. Turn `use_kl_loss` off with it."""
    kl_estimator_type: Annotated[Literal["k1", "k2", "k3"], _NEEDS_KL_IN_REWARD] = "k3"
    """The KL that goes into the reward is estimated by `k1`, `k2` or `k3`."""
    kl_ctrl: Annotated[KlControl, _NEEDS_KL_IN_REWARD] = KlControl()
    z_clip: Annotated[ZClip, ALSO_IN_FINE_TUNING] = ZClip()
    stale_clip: Annotated[StaleClip, _NEEDS_STALENESS] = StaleClip()

    @property
    def kl_in_reward(self) -> bool:
        """Whether a KL term is taken off the reward, which needs both its switch and a weight."""
        return self.use_kl_in_reward and self.kl_loss_coef > 0

    @property
    def ignores_reward(self) -> bool:
        """Whether a teacher takes the place of the task's reward."""
        return self.distillation.reward_mode == "replace"

    @property
    def has_returns(self) -> bool:
        """Whether the learner's ranks sum each token's later rewards, and perhaps whiten the sums."""
        return self.advantage_estimator in WHITENED or self.kl_in_reward

    @property
    def has_token_advantages(self) -> bool:
        """Whether the ranks finish every source's advantages token by token. An episode's 0 then need not stay 0."""
        return self.has_returns or bool(self.token_estimator or self.think_token_cost)

    @property
    def marks_reasoning(self) -> bool:
        """Whether anything in the learner may ask which tokens are reasoning."""
        return self.think_token_weight != 1 or self.think_token_cost > 0 or self.policy_loss_type not in LOSSES

    @property
    def least_group_size(self) -> int:
        """The number of unmasked episodes below which every advantage of a group is 0."""
        if self.ignores_reward or self.token_estimator:
            return 1
        if self.advantage_estimator == "rloo_n":
            return self.rloo_n_min_group_size
        if self.advantage_estimator in WITHOUT_BASELINE or self.advantage_estimator not in ESTIMATORS:
            return 1
        return 2

"""One rank of the policy, its reference, its critic and its teachers.

A step has three levels. Its batch is a list of mini-batches, each of which is one optimiser update. A mini-batch is a
list of micro-batches, each of which is one forward and backward pass, unless it has too many branches for one. A
micro-batch is a list of samples.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_core.algorithms.losses import LossSettings, divergence
from skyrl_core.algorithms.returns import ReturnSettings, concatenate
from skyrl_core.algorithms.token_terms import ReasoningCost
from skyrl_core.learner.advantages import TokenAdvantageEstimator
from skyrl_core.learner.columns import IS_REASONING, TEACHER_COLUMNS, TokenColumns, given_column, turn_sizes
from skyrl_core.learner.critic import Critic, CriticSettings
from skyrl_core.learner.distillation import Distiller, full_logprobs
from skyrl_core.learner.export import export_model, gathered
from skyrl_core.learner.fast_paths import choose_fast_paths
from skyrl_core.learner.logprobs import HeadSettings, LogprobModel, TargetLogprobs
from skyrl_core.learner.lora import LoraSettings, adapter_off, add_adapter, save_adapter
from skyrl_core.learner.objective import LossTerms, loss_metrics, loss_terms
from skyrl_core.learner.optimizers import ModelOptimizer, OptimizerSettings, StepResult
from skyrl_core.learner.packing import ALL_BRANCHES, Form, PackedBatch, Sample, pack
from skyrl_core.learner.parallel import ParallelContext
from skyrl_core.learner.parking import Parking
from skyrl_core.learner.router_replay import RouterReplay
from skyrl_core.learner.sharding import ModelSettings, defer_all_reduce, load_sharded, reshard
from skyrl_core.learner.spreading import TOKENWISE_LOSSES, Pass, in_step, spread
from skyrl_core.learner.state import LearnerState
from skyrl_core.learner.throughput import ThroughputMeter
from skyrl_core.trajectory import REFERENCE_LOGPROBS

MiniBatch = Sequence[Sequence[Sample]]
"""The micro-batches of one update. Ranks need equally many; empty ones make up the number."""


@dataclass(frozen=True)
class LearnerSettings:
    """Everything that a rank needs to build its models and to train them. All ranks get the same."""

    policy: ModelSettings
    device: str = "cpu"
    head: HeadSettings = field(default_factory=HeadSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    gradient_checkpointing: bool = True
    form: Form = "tree"
    update_epochs: int = 1
    forward_batch_size: int = 1
    """The samples in one pass without a gradient."""
    max_tokens: int | None = None
    """A micro-batch of more tokens is spread over several passes, branch by branch."""
    max_forward_tokens: int | None = None
    """The same for passes without a gradient."""
    timeout_sec: float = 7200
    reference: ModelSettings | None = None
    """The model of a KL term. With LoRA it may be None, and the policy without its adapter serves."""
    reference_is_apart: bool = False
    """The reference has ranks of its own, so the samples bring its logprobs with them."""
    teachers: Mapping[str, ModelSettings | None] = field(default_factory=dict)
    """Each teacher by name: its model, or None where its samples bring its logprobs with them."""
    marks_reasoning: bool = False
    """The samples say which of their tokens are reasoning."""
    reasoning_cost: ReasoningCost | None = None
    lora: LoraSettings | None = None
    returns: ReturnSettings | None = None
    """How each token gets an advantage of its own, or None where a sample's advantage is final."""
    critic: CriticSettings | None = None
    policy_replays: bool = False
    """The policy's routers follow the experts that the engines recorded. The next says so of the reference's."""
    reference_replays: bool = False
    attention_kernel: str = "flash2"
    """`flash2` is torch's own. `auto`, `flash4` and `flash3` ask for a newer one."""
    compile_layers: bool = False
    selective_checkpointing: bool = False
    """The checkpoints, if there are any, keep attention's output."""

    @property
    def sp_size(self) -> int:
        """The number of ranks that divide each micro-batch's tokens."""
        return self.policy.mesh.ranks_per_row

    @property
    def kl_in_reward(self) -> bool:
        """Whether the KL estimate is taken off each token's reward."""
        return bool(self.returns and self.returns.kl_coefficient)

    @property
    def needs_reference(self) -> bool:
        """Whether there is a KL term, in the loss or in the reward."""
        return bool(self.loss.kl_coefficient) or self.kl_in_reward

    @property
    def columns(self) -> list[str]:
        """The names of the columns that a loss can read under these settings, and not under all."""
        names = [IS_REASONING] if self.marks_reasoning else []
        if self.teachers:
            names += TEACHER_COLUMNS
        if self.loss.kl_coefficient:
            names.append(REFERENCE_LOGPROBS)
        return names


class StepAbandonedError(Exception):
    """A step was stopped before its first update, so the weights and the optimiser are as they were."""


class Learner:
    """One rank's shards of the models, and the step that trains them.

    Every method is a collective: all ranks call the same ones, in the same order. The default process group, and on a
    GPU the current device, must already be set.
    """

    def __init__(self, settings: LearnerSettings) -> None:
        assert settings.reference or settings.reference_is_apart or settings.lora or not settings.needs_reference
        self._settings = settings
        self._device = torch.device(settings.device)
        self._wants_to_stop: Callable[[], bool] | None = None

        packed = settings.form != "padded"
        load = partial(load_sharded, device=settings.device, packed=packed, timeout_sec=settings.timeout_sec)
        load_trainable = partial(load, trainable=True, checkpointing=settings.gradient_checkpointing)
        prepare = partial(add_adapter, settings=settings.lora) if settings.lora else None
        self.model = load_trainable(settings.policy, prepare=prepare)
        load_frozen = partial(load, trainable=False, checkpointing=False)
        reference = settings.reference and load_frozen(settings.reference)
        teachers = {name: model and load_frozen(model) for name, model in settings.teachers.items()}
        self._critic = Critic(settings.critic, load_trainable) if settings.critic else None
        self._parallel = ParallelContext(self._device, settings.sp_size, settings.timeout_sec)

        language_models = filter(None, [self.model, reference, *teachers.values()])
        runs: dict[Any, Any] = {
            each: partial(full_logprobs, LogprobModel(each, settings.head)) for each in language_models
        }
        if self._critic:
            runs[self._critic.model] = self._critic.values
        self.fast_paths = choose_fast_paths(runs, settings, self._parallel)

        replay = RouterReplay(self.model, settings.device) if settings.policy_replays else None
        self._policy = LogprobModel(self.model, settings.head, replay)
        self._reference = self._policy  # with LoRA, the policy serves with its adapter off
        if reference:
            replay = RouterReplay(reference, settings.device) if settings.reference_replays else None
            self._reference = LogprobModel(reference, settings.head, replay)
        self._distiller: Distiller | None = None
        if teachers:
            self._distiller = Distiller(self._policy, teachers, settings.head, self._parallel)
        self.meter = ThroughputMeter(self.model, self._device)
        self.optimizer = ModelOptimizer(self.model, settings.optimizer)
        estimator_state: dict[str, Any] = {}  # the estimator changes it in place, and checkpoints hold it
        self._estimator: TokenAdvantageEstimator | None = None
        if settings.returns:
            has_critic = self._critic is not None
            self._estimator = TokenAdvantageEstimator(
                settings.returns, self._parallel, estimator_state, has_critic=has_critic
            )
        optimizers = {"": self.optimizer}  # by the prefix of their entries in a checkpoint
        if self._critic:
            optimizers["critic_"] = self._critic.optimizer
        self.state = LearnerState(optimizers, estimator_state, settings.timeout_sec)
        models = [self.model, self._reference.model, self._critic and self._critic.model, *teachers.values()]
        self.parking = Parking(list(filter(None, models)), list(optimizers.values()), settings.device)

    def step(
        self,
        mini_batches: Sequence[MiniBatch],
        lr: float,
        wants_to_stop: Callable[[], bool] | None = None,
        critic_lr: float = 0.0,
    ) -> dict[str, float]:
        """Makes one update for each mini-batch in each epoch, and returns the step's metrics.

        Until the first update, any rank's `wants_to_stop` makes all ranks raise `StepAbandonedError`.
        """
        self._wants_to_stop = wants_to_stop
        mini_batches, metrics = self.precompute(mini_batches)
        updates = []
        for _ in range(self._settings.update_epochs):
            for mini_batch in mini_batches:
                updates.append(self._update(mini_batch, lr, critic_lr))
        if self._estimator and self._settings.kl_in_reward:
            episodes = sum(len(_samples_of(mini_batch)) for mini_batch in mini_batches)
            self._estimator.adapt_kl(metrics["policy/reward_kl"], episodes)
        if self._policy.replay:
            metrics |= self._policy.replay.take_metrics()
        return metrics | _step_metrics(updates, updates_per_epoch=len(mini_batches)) | {"policy/lr": lr}

    def precompute(self, mini_batches: Sequence[MiniBatch]) -> tuple[list[MiniBatch], dict[str, float]]:
        """Adds to the samples what must be computed before the first update, and returns them with its metrics.

        As the settings need them, those are the logprobs of the policy, the reference and the teachers, the critic's
        values, and each token's advantage.
        """
        samples: list[Sample] = []
        reward_kls: list[Tensor] = []
        for index, mini_batch in enumerate(mini_batches):
            with_outputs, kls = self._run_models(_samples_of(mini_batch), is_first=index == 0)
            samples += with_outputs
            reward_kls += kls
        metrics: dict[str, float] = {}
        if self._estimator:
            samples, metrics = self._estimator.estimate(samples, reward_kls)
        if self._distiller:
            samples, divergences = self._distiller.distil(samples, self._infer_each)
            metrics |= divergences
        if cost := self._settings.reasoning_cost:
            costs = [cost.of_tokens(sample.columns[IS_REASONING], turn_sizes(sample)) for sample in samples]
            advantages = [sample.advantage - own for sample, own in zip(samples, costs, strict=True)]
            samples = _with_field(samples, "advantage", advantages)
        if self._settings.marks_reasoning:
            flags = [sample.columns[IS_REASONING] for sample in samples]
            metrics["policy/reasoning_share"] = self._parallel.mean(concatenate(flags))
        return _regroup(samples, like=mini_batches), metrics

    def _run_models(self, samples: list[Sample], *, is_first: bool) -> tuple[list[Sample], list[Tensor]]:
        """Returns one mini-batch's samples with the models' outputs, and their KL estimates for the reward, if any."""
        settings = self._settings
        # The step's first update needs no pass of its own: its forward pass still has the starting weights.
        trains_after_an_update = not is_first or settings.update_epochs > 1
        needs_start_logprobs = settings.loss.clip_reference == "learner" and trains_after_an_update
        if needs_start_logprobs or settings.kl_in_reward:
            policy = self._infer_each(samples, self.model, self._policy_logprobs)
            samples = _with_field(samples, "start_logprobs", [logprobs for logprobs, _ in policy])
        reward_kls = []
        if settings.needs_reference:
            if settings.reference_is_apart:
                reference = given_column(samples, REFERENCE_LOGPROBS)
            else:
                reference = self._infer_each(samples, self._reference.model, self._reference_logprobs)
            if settings.returns and settings.kl_in_reward:
                for (_, own_logprobs), reference_logprobs in zip(policy, reference, strict=True):
                    reward_kls.append(divergence(settings.returns.kl_estimator, own_logprobs, reference_logprobs))
            else:
                samples = _with_field(samples, "reference_logprobs", reference)
        if self._critic:
            values = self._infer_each(samples, self._critic.model, self._critic.values)
            samples = _with_field(samples, "start_values", values)
        return samples, reward_kls

    def _update(self, mini_batch: MiniBatch, lr: float, critic_lr: float) -> dict[str, float]:
        """Makes one optimiser update of the policy, and of the critic if there is one."""
        metrics = self.forward_backward(mini_batch)
        self._wants_to_stop = None  # from here on there is no way back
        has_tokens = metrics["policy/trained_tokens"] > 0
        result = _step_or_skip(self.optimizer, lr, has_tokens)
        if self._critic:
            metrics["critic/loss"] = self.critic_forward_backward(mini_batch)
            metrics["critic/grad_norm"] = _step_or_skip(self._critic.optimizer, critic_lr, has_tokens).grad_norm
        return metrics | {"policy/grad_norm": result.grad_norm, "policy/updated": float(result.updated)}

    def forward_backward(self, mini_batch: MiniBatch) -> dict[str, float]:
        """Adds the gradient of a precomputed mini-batch's loss to the policy's, and returns the loss's metrics."""
        settings = self._settings
        regularised = bool(settings.loss.kl_coefficient or settings.loss.entropy_coefficient)
        sums = torch.zeros(len(LossTerms._fields), dtype=torch.float64, device=self._device)
        passes = self._training_passes(mini_batch)
        for index, (samples, branches, means) in enumerate(passes):
            self._stop_if_asked(has_deferred=index > 0)
            defer_all_reduce(self.model, settings.policy, index < len(passes) - 1)
            batch = replace(self._pack(samples, branches), given_means=means)
            logprobs = self._policy(batch, full_vocabulary=regularised)
            self.meter.add(batch, full_vocabulary=regularised or not settings.head.is_linear)
            columns = TokenColumns(batch, samples, settings.columns)
            terms = loss_terms(batch, logprobs, settings.loss, self._parallel.sp_group, columns)
            terms.loss.backward()
            sums += terms.sums()
        dist.all_reduce(sums)
        return loss_metrics(sums, settings.loss)

    def critic_forward_backward(self, mini_batch: MiniBatch) -> float:
        """Adds the gradient of the value loss, a mean over all ranks' targets, to the critic's. Returns that loss."""
        settings = self._settings
        assert self._critic and settings.critic
        local_targets = sum(sample.num_targets for sample in _samples_of(mini_batch))
        targets = max(self._parallel.data_parallel_sum(local_targets), 1)
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        passes = [each for samples in mini_batch for each in spread(samples, settings.max_tokens, settings.form)]
        passes = in_step(passes, self._parallel)
        for index, (samples, branches, _) in enumerate(passes):
            defer_all_reduce(self._critic.model, settings.critic.model, index < len(passes) - 1)
            loss = self._critic.summed_loss(self._pack(samples, branches)) / targets
            loss.backward()
            total += loss.detach()
        return self._parallel.sum(total.item())

    def logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """Returns the policy's logprob of every sampled token, in order."""
        logprobs, _ = self._infer(samples, self.model, self._policy_logprobs)
        return logprobs.tolist()

    def mean_logprob(self, mini_batch: MiniBatch) -> float:
        """Returns the policy's mean logprob over the targets of all ranks."""
        logprobs = [self._infer(samples, self.model, self._policy_logprobs)[0] for samples in mini_batch]
        return self._parallel.mean(concatenate([each.cpu() for each in logprobs]))

    def export(self, folder: Path, dtype: torch.dtype = torch.float32, *, adapter_only: bool = False) -> None:
        """Has rank 0 write the policy in Hugging Face's format, or only its adapter in PEFT's."""
        lora = self._settings.lora
        if not (adapter_only and lora):
            export_model(self.model, lora, folder, dtype)
        elif weights := gathered(self.optimizer.weights):  # only rank 0 gets them
            save_adapter(weights, lora, folder)

    def _stop_if_asked(self, *, has_deferred: bool = False) -> None:
        """Raises `StepAbandonedError` on all ranks if any of them wants to stop."""
        if self._wants_to_stop is None:
            return
        ranks_that_want_to_stop = self._parallel.sum(self._wants_to_stop())
        if ranks_that_want_to_stop:
            if has_deferred:  # only a backward pass makes FSDP give up its sums, which would enter the next gradient
                defer_all_reduce(self.model, self._settings.policy, False)
                self._policy(self._pack([]), full_vocabulary=False).logprobs.sum().backward()
            self.optimizer.zero_grad()
            self._wants_to_stop = None
            raise StepAbandonedError

    def _pack(self, samples: Sequence[Sample], branches: slice = ALL_BRANCHES) -> PackedBatch:
        return pack(samples, self._device, self._settings.form, self._parallel.sp_group, branches)

    def _training_passes(self, mini_batch: MiniBatch) -> list[Pass]:
        """Returns the policy's passes. Where they divide an episode, its means are found first if the loss may ask."""
        settings = self._settings
        passes: list[Pass] = []
        for samples in mini_batch:
            own = spread(samples, settings.max_tokens, settings.form)
            if settings.loss.name not in TOKENWISE_LOSSES and self._parallel.max(len(own)) > 1:
                means = self._episode_means(samples)
                own = [each._replace(episode_means=means) for each in own]
            passes += own
        return in_step(passes, self._parallel)

    def _episode_means(self, samples: Sequence[Sample]) -> list[Tensor]:
        """Evaluates the loss of a whole micro-batch without a gradient, and returns the means that it asked for."""
        logprobs, _ = self._infer(samples, self.model, self._policy_logprobs).cpu()
        batch = pack(samples, logprobs.device, "packed")
        zeros = torch.zeros_like(logprobs)
        columns = TokenColumns(batch, samples, self._settings.columns)
        loss_terms(batch, TargetLogprobs(logprobs, zeros, zeros, zeros), self._settings.loss, None, columns)
        return batch.found_means

    def _policy_logprobs(self, batch: PackedBatch) -> Tensor:
        """Returns `[2, targets]`: under the sampling distribution, and over the full vocabulary."""
        found = self._policy(batch, full_vocabulary=self._settings.kl_in_reward)
        return torch.stack([found.logprobs, found.full_logprobs])

    def _reference_logprobs(self, batch: PackedBatch) -> Tensor:
        """Returns `[targets]`, over the full vocabulary."""
        with adapter_off(self.model) if self._reference is self._policy else nullcontext():
            return self._reference(batch, full_vocabulary=True).full_logprobs

    def _infer_each(self, samples: Sequence[Sample], model: Any, run: Callable[[PackedBatch], Tensor]) -> list[Tensor]:
        """Runs `_infer` on a few samples at a time, and returns each sample's `[..., targets]`, on the host.

        Every rank makes as many passes as the one with the most samples, because each pass gathers weights.
        """
        size = self._settings.forward_batch_size
        outputs = []
        for start in range(0, self._parallel.max(len(samples)), size):
            self._stop_if_asked()
            outputs.append(self._infer(samples[start : start + size], model, run))
        if not samples:
            return []
        return list(torch.cat(outputs, dim=-1).cpu().split([sample.num_targets for sample in samples], dim=-1))

    @torch.no_grad()
    def _infer(self, samples: Sequence[Sample], model: Any, run: Callable[[PackedBatch], Tensor]) -> Tensor:
        """Runs the samples without a gradient, and returns `[..., targets]` of all sequence shards."""
        settings = self._settings
        parts = []
        for each in in_step(spread(samples, settings.max_forward_tokens, settings.form), self._parallel):
            batch = self._pack(each.samples, each.branches)
            parts.append((batch.target_indices, run(batch)))
            reshard(model)
        indices, local = (torch.cat(tensors, dim=-1) for tensors in zip(*parts, strict=True))
        output = torch.zeros(*local.shape[:-1], sum(sample.num_targets for sample in samples), device=self._device)
        output[..., indices] = local
        if self._parallel.sp_group:
            dist.all_reduce(output, group=self._parallel.sp_group)
        return output


def _samples_of(mini_batch: MiniBatch) -> list[Sample]:
    return [sample for micro_batch in mini_batch for sample in micro_batch]


def _with_field(samples: Sequence[Sample], name: str, values: Sequence[Any]) -> list[Sample]:
    return [replace(sample, **{name: value}) for sample, value in zip(samples, values, strict=True)]


def _regroup(samples: Sequence[Sample], like: Sequence[MiniBatch]) -> list[MiniBatch]:
    """Divides a flat list of samples into mini-batches and micro-batches of the same sizes as `like`."""
    remaining = iter(samples)
    return [[list(islice(remaining, len(micro_batch))) for micro_batch in mini_batch] for mini_batch in like]


def _step_or_skip(optimizer: ModelOptimizer, lr: float, has_tokens: bool) -> StepResult:
    """Skips an update without tokens, in which momentum alone would move the weights."""
    if has_tokens:
        return optimizer.step(lr)
    optimizer.zero_grad()
    return StepResult(grad_norm=0.0, updated=False)


def _step_metrics(updates: Sequence[dict[str, float]], updates_per_epoch: int) -> dict[str, float]:
    """Averages the updates' metrics, weighted by their tokens. Tokens count once, however many epochs there are."""
    tokens = [update["policy/trained_tokens"] for update in updates]
    weights = tokens if any(tokens) else None
    metrics = {name: fmean((update[name] for update in updates), weights) for name in updates[0]}
    metrics["policy/trained_tokens"] = sum(tokens[:updates_per_epoch])
    metrics["policy/updated"] = sum(update["policy/updated"] for update in updates)
    return metrics

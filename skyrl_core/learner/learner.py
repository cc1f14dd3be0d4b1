"""One rank of the policy and its reference. Every method is a collective: all ranks call the same, in order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from skyrl_core.algorithms.losses import LossSettings, clipped_loss, k3_divergence
from skyrl_core.learner.logprobs import HeadSettings, Scorer
from skyrl_core.learner.packing import Form, PackedBatch, Sample, pack
from skyrl_core.learner.sharding import ModelSettings, sharded_model
from skyrl_core.learner.state import LearnerState
from skyrl_core.learner.throughput import Meter

MiniBatch = Sequence[Sequence[Sample]]
"""The micro-batches of one update. Ranks need equally many; empty ones make up the number."""

# `accumulate` adds up these, and then the terms of these means over the trained tokens.
_SUMS = ("policy/loss", "policy/trained_tokens")
_MEANS = (
    "policy/logprob_gap",
    "policy/entropy",
    "policy/clip_fraction",
    "policy/importance_weight",
    "policy/kl",
    "policy/vocabulary_entropy",
)


@dataclass(frozen=True)
class LearnerSettings:
    policy: ModelSettings
    device: str = "cpu"
    head: HeadSettings = field(default_factory=HeadSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    gradient_checkpointing: bool = True
    form: Form = "tree"
    sequence_ranks: int = 1
    """This many neighbouring ranks get the same micro-batches, and divide each one's tokens."""
    update_epochs: int = 1
    forward_batch_size: int = 1
    save_timeout_sec: float = 7200
    reference: ModelSettings | None = None
    """Needed for a KL term."""


class StepAbandonedError(Exception):
    """The weights and the optimiser are as they were before the step."""


class Learner:
    """Needs the default process group, and on a GPU the current device, to be set."""

    def __init__(self, settings: LearnerSettings) -> None:
        assert (settings.reference is not None) == (settings.loss.kl_coefficient > 0)
        self._settings, self._device = settings, torch.device(settings.device)
        load = partial(sharded_model, device=settings.device, packed=settings.form != "padded")
        self.model = load(settings.policy, trained=True, checkpointing=settings.gradient_checkpointing)
        self._policy = Scorer(self.model, settings.head)
        self._reference = settings.reference and Scorer(
            load(settings.reference, trained=False, checkpointing=False), settings.head
        )
        sharing, timeout = settings.sequence_ranks, timedelta(seconds=settings.save_timeout_sec)
        self._sequence_group = dist.new_subgroups(sharing, timeout=timeout)[0] if sharing > 1 else None
        self.meter = Meter(self.model, self._device)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self.state = LearnerState(self.model, self._optimizer, settings.save_timeout_sec)
        self._wants_to_stop: Callable[[], bool] | None = None

    def step(
        self, mini_batches: Sequence[MiniBatch], lr: float, wants_to_stop: Callable[[], bool] | None = None
    ) -> dict[str, float]:
        """One update for each mini-batch in each epoch. Until the first, any rank's `wants_to_stop` abandons it."""
        self._wants_to_stop = wants_to_stop
        self._optimizer.param_groups[0]["lr"] = lr
        scored = self.score(mini_batches)
        updates = [self._update(mini_batch) for _ in range(self._settings.update_epochs) for mini_batch in scored]
        tokens = [update["policy/trained_tokens"] for update in updates]
        weights = tokens if any(tokens) else None
        metrics = {name: fmean((update[name] for update in updates), weights) for name in updates[0]}
        return metrics | {
            "policy/trained_tokens": sum(tokens[: len(scored)]),
            "policy/updated": sum(update["policy/updated"] for update in updates),
            "policy/lr": lr,
        }

    def _stop_if_asked(self) -> None:
        if self._wants_to_stop:
            asked = torch.tensor(int(self._wants_to_stop()), device=self._device)
            dist.all_reduce(asked)
            if asked:
                self._optimizer.zero_grad()
                self._wants_to_stop = None
                raise StepAbandonedError

    def score(self, mini_batches: Sequence[MiniBatch]) -> Sequence[MiniBatch]:
        """Adds the reference's logprobs to the samples, and the policy's where an update would change them first."""
        if self._reference:
            mini_batches = [self._scored(batch, "reference_logprobs", self._reference) for batch in mini_batches]
        if self._settings.loss.clip_reference == "learner":
            # The first update's own pass is still the learner at the start of the step.
            own = int(self._settings.update_epochs == 1)
            later = [self._scored(batch, "start_logprobs", self._policy) for batch in mini_batches[own:]]
            mini_batches = [*mini_batches[:own], *later]
        return mini_batches

    def _scored(self, mini_batch: MiniBatch, name: str, scorer: Scorer) -> MiniBatch:
        samples, size = [sample for batch in mini_batch for sample in batch], self._settings.forward_batch_size
        most = torch.tensor(len(samples), device=self._device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        scored: list[Sample] = []
        for start in range(0, int(most), size):
            self._stop_if_asked()
            part = samples[start : start + size]
            scores = self._forward(scorer, part).split([sample.targets for sample in part])
            scored += [replace(s, **cast(Any, {name: score})) for s, score in zip(part, scores, strict=True)]
        remaining = iter(scored)
        return [list(islice(remaining, len(batch))) for batch in mini_batch]

    @torch.no_grad()
    def _forward(self, scorer: Scorer, samples: Sequence[Sample]) -> Tensor:
        batch = self._pack(samples)
        scores = scorer(batch, whole=scorer is self._reference)
        for module in scorer.model.modules():  # gathered weights are kept for a backward pass, and none comes
            if isinstance(module, FSDPModule):
                module.reshard()
        logprobs = torch.zeros(sum(sample.targets for sample in samples), device=self._device)
        logprobs[batch.target_numbers] = scores.whole_logprobs if scorer is self._reference else scores.logprobs
        if self._sequence_group:
            dist.all_reduce(logprobs, group=self._sequence_group)
        return logprobs.cpu()

    def _pack(self, samples: Sequence[Sample]) -> PackedBatch:
        return pack(samples, self._device, self._settings.form, self._sequence_group)

    def _update(self, mini_batch: MiniBatch) -> dict[str, float]:
        metrics, norm = self.accumulate(mini_batch), 0.0
        self._wants_to_stop = None  # from here on there is no way back
        if metrics["policy/trained_tokens"]:
            sharded_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.max_grad_norm)
            norm = cast(DTensor, sharded_norm).full_tensor().item()
        # Both numbers are global, so all ranks decide alike. Even without a gradient, AdamW would move the weights.
        updated = bool(metrics["policy/trained_tokens"]) and math.isfinite(norm)
        if updated:
            self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"policy/grad_norm": norm, "policy/updated": float(updated)}

    def accumulate(self, mini_batch: MiniBatch) -> dict[str, float]:
        """Adds the gradient of a scored mini-batch's loss to the parameters."""
        sums = torch.zeros(len(_SUMS) + len(_MEANS), dtype=torch.float64, device=self._device)
        for samples in mini_batch:
            self._stop_if_asked()
            loss, *terms = self._loss(self._pack(samples))
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and we want the sum
            sums += torch.stack([term.detach().sum(dtype=torch.float64) for term in (loss, *terms)])
        dist.all_reduce(sums)
        total_loss, tokens, *totals = sums.tolist()
        means = {name: total / max(tokens, 1) for name, total in zip(_MEANS, totals, strict=True)}
        if not self._reference:
            del means["policy/kl"]
        if not self._settings.loss.entropy_coefficient:
            del means["policy/vocabulary_entropy"]
        return {"policy/loss": total_loss, "policy/trained_tokens": tokens, **means}

    def _loss(self, batch: PackedBatch) -> tuple[Tensor, ...]:
        """The terms of `_SUMS` and `_MEANS`."""
        settings = self._settings.loss
        regularised = bool(settings.kl_coefficient or settings.entropy_coefficient)
        logprobs, entropy, whole, whole_entropy = self._policy(batch, whole=regularised)
        self.meter.add(batch, whole_head=regularised or not self._settings.head.plain)
        start = logprobs.detach() if batch.start_logprobs is None else batch.start_logprobs
        token = clipped_loss(logprobs, start, batch.sampler_logprobs, batch.advantages, settings)
        loss = token.loss * batch.weights
        divergence = torch.zeros_like(start)
        if batch.reference_logprobs is not None:
            divergence = k3_divergence(whole, batch.reference_logprobs)
            loss = loss + settings.kl_coefficient * divergence * batch.kl_weights
        if settings.entropy_coefficient:
            loss = loss - settings.entropy_coefficient * whole_entropy * batch.entropy_weights
        gap, count = (start - batch.sampler_logprobs).abs(), torch.ones_like(start)
        return loss.sum(), count, gap, entropy, token.clipped, token.importance, divergence, whole_entropy

    def logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """Of every sampled token, in order."""
        return self._forward(self._policy, samples).tolist()

    def export(self, folder: Path) -> None:
        """Rank 0 writes the fp32 master weights in Hugging Face format."""
        state = get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            distinct = dict(self.model.named_parameters())
            for name, _ in self.model.named_parameters(remove_duplicate=False):
                if name not in distinct:  # gathering gave a tied weight a copy of its own
                    del state[name]
            self.model.save_pretrained(folder, state_dict=state)
            # FSDP renames the model's class, and `save_pretrained` records that name.
            self.model.config.architectures = [type(self.model).__name__.removeprefix("FSDP")]
            self.model.config.save_pretrained(folder)

"""One rank of the policy. Every method is a collective: all ranks call the same ones in the same order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from skyrl_core.algorithms.losses import LossSettings, clipped_loss
from skyrl_core.learner.attention import PACKED_ATTENTION
from skyrl_core.learner.logprobs import target_logprobs
from skyrl_core.learner.packing import Sample, pack

# Means over the trained tokens, in the order in which `accumulate` sums them.
_TOKEN_METRICS = ("policy/logprob_gap", "policy/entropy", "policy/clip_fraction", "policy/importance_weight")


@dataclass(frozen=True)
class LearnerSettings:
    model_dir: str
    device: str = "cpu"
    temperature: float = 1.0
    loss: LossSettings = field(default_factory=LossSettings)
    lr: float = 1e-6
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    shards: int = -1
    reshard_after_forward: bool = True
    gradient_checkpointing: bool = True


class Learner:
    """Needs the default process group, and on a GPU the current device, to be set."""

    def __init__(self, settings: LearnerSettings) -> None:
        self._settings = settings
        self._device = torch.device(settings.device)
        self.model = _sharded_model(settings)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), settings.lr, settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, micro_batches: Iterable[Sequence[Sample]]) -> dict[str, float]:
        """One update. Ranks need equally many micro-batches; empty ones make up the number."""
        metrics = self.accumulate(micro_batches)
        norm = 0.0
        if metrics["policy/trained_tokens"]:
            sharded_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.max_grad_norm)
            norm = cast(DTensor, sharded_norm).full_tensor().item()
        # Both numbers are global, so all ranks decide alike. Even without a gradient, AdamW would move the weights.
        updated = bool(metrics["policy/trained_tokens"]) and math.isfinite(norm)
        if updated:
            self._optimizer.step()
        self._optimizer.zero_grad()
        return metrics | {"policy/grad_norm": norm, "policy/updated": float(updated)}

    def accumulate(self, micro_batches: Iterable[Sequence[Sample]]) -> dict[str, float]:
        """Adds the gradient of the whole batch's loss to the parameters."""
        sums = torch.zeros(2 + len(_TOKEN_METRICS), dtype=torch.float64, device=self._device)
        for samples in micro_batches:
            batch = pack(samples, self._device)
            logprobs, entropy = target_logprobs(self.model, batch, self._settings.temperature)
            # With one update per batch, this pass is itself the learner at the start of the step.
            start = logprobs.detach()
            token = clipped_loss(logprobs, start, batch.sampler_logprobs, batch.advantages, self._settings.loss)
            loss = (token.loss * batch.weights).sum()
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and we want the sum
            gap = (start - batch.sampler_logprobs).abs()
            terms = (loss.detach(), torch.ones_like(start), gap, entropy, token.clipped, token.importance)
            sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
        dist.all_reduce(sums)
        total_loss, tokens, *totals = sums.tolist()
        means = {name: total / max(tokens, 1) for name, total in zip(_TOKEN_METRICS, totals, strict=True)}
        return {"policy/loss": total_loss, "policy/trained_tokens": tokens, **means}

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample]) -> list[float]:
        """Of every sampled token, in order."""
        logprobs, _ = target_logprobs(self.model, pack(samples, self._device), self._settings.temperature)
        self.model.reshard()  # the root keeps its gathered weights for a backward pass, and none comes
        return logprobs.tolist()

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


def _sharded_model(settings: LearnerSettings) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(
        settings.model_dir, dtype=torch.float32, attn_implementation=PACKED_ATTENTION
    )
    # The engine samples without dropout. Only the layers' own flag is set, since it gates checkpointing.
    model.eval()
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    if settings.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in layers:
            layer.training = True

    ranks = dist.get_world_size()
    if settings.shards in (-1, ranks):
        mesh = init_device_mesh(settings.device, (ranks,))
    else:
        shape = (ranks // settings.shards, settings.shards)
        mesh = init_device_mesh(settings.device, shape, mesh_dim_names=("replicate", "shard"))
    compute_dtype = torch.bfloat16 if settings.device == "cuda" else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision, reshard_after_forward=settings.reshard_after_forward)
    # The embedding and the head both fall to the root's group, which keeps them one parameter where they are tied.
    fully_shard(model, mesh=mesh, mp_policy=precision)
    return model

"""Several adapters that take turns in one learner. Every public method is a collective.

The model has one adapter, of the largest rank. A tenant of a smaller rank, or one that leaves a layer out, has zero
rows in A and zero columns in B there. Each makes the other's gradient zero, so they stay as they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import distribute_tensor

from skyrl_core.learner.export import gathered
from skyrl_core.learner.learner import Learner, LearnerSettings
from skyrl_core.learner.lora import LoraSettings, peft_name, save_adapter
from skyrl_core.learner.optimizers import ModelOptimizer, OptimizerSettings
from skyrl_core.learner.packing import Sample
from skyrl_core.learner.sharding import reshard
from skyrl_core.learner.transfer import to_device
from skyrl_core.tinker.learner.any_targets import AnyTargetModel
from skyrl_core.tinker.learner.losses import Datum, LossChoice, datum_loss
from skyrl_core.trajectory import Reply, Turn

OPTIMIZER_FILE = "optimizer.safetensors"
_MOMENTS = ("exp_avg", "exp_avg_sq")
# Far beyond anything trained. Larger weights could give an engine NaNs, and every tenant shares the engines.
_MAX_WEIGHT = 1e4


class UnchangedError(Exception):
    """A request failed, and left every tenant as it was and the ranks in step."""


@dataclass(frozen=True)
class AdamStep:
    """The hyperparameters that a client sends with each optimiser step."""

    learning_rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_clip_norm: float
    """The norm to clip to, or 0 for no clipping."""


class _Adam(ModelOptimizer):
    """A tenant's AdamW, whose hyperparameters may change with every step."""

    def step_with(self, step: AdamStep) -> float:
        """Takes a step with these hyperparameters, and returns the gradient's norm before clipping."""
        self._settings = replace(self._settings, max_grad_norm=step.grad_clip_norm or math.inf)
        for group in self._optimizers[0].param_groups:
            group.update(betas=(step.beta1, step.beta2), eps=step.eps, weight_decay=step.weight_decay)
        return self.step(step.learning_rate).grad_norm


@dataclass
class _Tenant:
    """One client's adapter and its training state, which stay here while another is in the model."""

    lora: LoraSettings
    shards: dict[str, Tensor]
    """This rank's part of the weights."""
    adam: _Adam
    gradient: dict[str, Any] = field(default_factory=dict)
    """What has accumulated since the last optimiser step."""


class SharedLearner(Learner):
    """A learner whose one adapter holds the weights of whichever tenant was last asked for, by its key."""

    def __init__(self, settings: LearnerSettings) -> None:
        super().__init__(settings)
        self._weights: dict[str, Any] = self.optimizer.weights
        self._layers = {name: layer for name, layer in self.model.named_modules() if hasattr(layer, "lora_A")}
        self._any_targets = AnyTargetModel(self.model, settings.head)
        self._tenants: dict[str, _Tenant] = {}
        self._resident: _Tenant | None = None

    def describe(self) -> tuple[int, dict[str, list[str]]]:
        """Returns the vocabulary's size, and the last names of the adapted layers in `attn`, `mlp` and `unembed`."""
        head = self.model.get_output_embeddings()
        parts: dict[str, set[str]] = {}
        for name, layer in self._layers.items():
            parent, _, last = name.rpartition(".")
            if layer is head:
                part = "unembed"
            elif "attn" in parent or "attention" in parent:
                part = "attn"
            else:
                part = "mlp"
            parts.setdefault(part, set()).add(last)
        return head.weight.shape[0], {part: sorted(names) for part, names in parts.items()}

    def create(self, key: str, lora: LoraSettings) -> None:
        """Adds a tenant whose B is zero, and whose A is drawn from the distribution that PEFT uses."""
        generator = torch.Generator().manual_seed(lora.seed)
        weights = {}
        for name in self._adapted(lora):
            if ".lora_A." in name:
                inputs = self._weights[name].shape[1]
                weights[name] = (2 * torch.rand(lora.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
        self._add_tenant(key, lora, weights)

    def restore(self, key: str, lora: LoraSettings, folder: Path, with_optimizer: bool) -> None:
        """Adds a tenant from what `save` wrote on any number of ranks. It replaces a tenant of that key."""
        saved = load_file(folder / "adapter_model.safetensors")
        tenant = self._add_tenant(key, lora, {name: saved[peft_name(name)] for name in self._adapted(lora)})
        if with_optimizer and (state := load_file(folder / OPTIMIZER_FILE)):
            tenant.adam.reset(self._weights)
            for name, moments in tenant.adam.moments().items():
                moments["step"].copy_(state["step"])
                for kind in _MOMENTS:
                    _local(moments[kind]).copy_(self._shard(name, state.get(f"{name}.{kind}")))

    def drop(self, key: str) -> None:
        """Forgets a tenant, if there is one of that key."""
        if self._tenants.pop(key, None) is self._resident:
            self._resident = None

    def run(
        self, key: str, micro_batches: Sequence[Sequence[Datum]], loss: LossChoice | None, backward: bool
    ) -> tuple[list[NDArray], float]:
        """Runs the datums, and with `backward` adds their loss's gradient to the tenant's.

        Returns the logprobs of this rank's datums, and the loss of all ranks'.
        """
        tenant = self._install(key)
        summed_loss = torch.zeros((), dtype=torch.float64, device=self._device)
        outputs = []
        for datums in micro_batches:
            with torch.set_grad_enabled(backward):
                flat = self._logprobs(datums)
                by_datum = flat.split([datum.targets.size for datum in datums]) if datums else ()
                batch_loss = flat[:0].sum()  # this 0 ties a micro-batch without datums to the graph
                for own, datum in zip(by_datum, datums, strict=True):
                    outputs.append(own.detach().reshape(datum.targets.shape))
                    if loss:
                        batch_loss = batch_loss + datum_loss(own, datum, loss)
            if backward:
                batch_loss.backward()
            summed_loss += batch_loss.detach()
        reshard(self.model)
        logprobs = [own.cpu().numpy() for own in outputs]
        local_loss = summed_loss.item() / self._parallel.sp_size

        gradient = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        self.optimizer.zero_grad()
        for name in gradient.keys() & tenant.gradient.keys():
            _local(gradient[name]).add_(_local(tenant.gradient[name]))
        local_norm = torch.nn.utils.get_total_norm(map(_local, gradient.values())).item()
        total_loss = self._parallel.sum(local_loss)
        if not math.isfinite(total_loss + self._parallel.sum(local_norm)):
            raise UnchangedError("The loss or its gradient is not finite, so nothing was added to the gradient")
        tenant.gradient |= gradient
        return logprobs, total_loss

    def optimize(self, key: str, step: AdamStep) -> float:
        """Uses up the tenant's gradient, and returns its norm before clipping. Without one, nothing changes."""
        tenant = self._install(key)
        for name, gradient in tenant.gradient.items():
            self._weights[name].grad = gradient
        tenant.gradient = {}
        norm = tenant.adam.step_with(step)
        for name, weight in self._weights.items():
            tenant.shards[name].copy_(_local(weight))
        return norm

    def save(self, key: str, folder: Path, with_optimizer: bool) -> None:
        """Rank 0 writes the adapter at the tenant's own rank, in PEFT's format. Only it can fail."""
        tenant = self._install(key)
        names = self._adapted(tenant.lora)
        weights = _gather_unpadded({name: self._weights[name] for name in names}, tenant.lora.rank)
        moments = tenant.adam.moments() if with_optimizer else {}
        state = {}
        if moments:
            sharded = {f"{name}.{kind}": moments[name][kind] for name in names for kind in _MOMENTS}
            state = _gather_unpadded(sharded, tenant.lora.rank)
        if dist.get_rank() != 0:
            return
        if not all(weight.abs().max() <= _MAX_WEIGHT for weight in weights.values()):
            raise UnchangedError(f"The adapter has diverged: a weight is beyond {_MAX_WEIGHT:g}")
        try:
            save_adapter(weights, tenant.lora, folder)
            if with_optimizer:
                if moments:
                    state["step"] = moments[names[0]]["step"].cpu()
                save_file(state, folder / OPTIMIZER_FILE)
        except Exception as error:  # safetensors has its own class for a full disk
            raise UnchangedError(f"The weights cannot be written: {error}") from None

    def _adapted(self, lora: LoraSettings) -> list[str]:
        """Returns the names of the weights that an adapter of these settings uses."""
        return [name for name in self._weights if name.split(".")[-4] in lora.targets]

    def _shard(self, name: str, corner: Tensor | None) -> Tensor:
        """Returns this rank's shard of a weight that is zero outside its top left `corner`."""
        weight = self._weights[name]
        padded = torch.zeros(weight.shape)
        if corner is not None:
            padded[: corner.shape[0], : corner.shape[1]] = corner
        sharded = distribute_tensor(padded, weight.device_mesh, weight.placements, src_data_rank=None)
        return sharded.to_local().to(_local(weight).device, copy=True)

    def _add_tenant(self, key: str, lora: LoraSettings, weights: Mapping[str, Tensor]) -> _Tenant:
        shards = {name: self._shard(name, weights.get(name)) for name in self._weights}
        self._tenants[key] = _Tenant(lora=lora, shards=shards, adam=_Adam(self.model, OptimizerSettings()))
        return self._install(key)

    def _install(self, key: str) -> _Tenant:
        """Copies a tenant's weights and scale into the model, unless they are there."""
        tenant = self._tenants[key]
        if tenant is not self._resident:
            for name, weight in self._weights.items():
                _local(weight).copy_(tenant.shards[name])
            for layer in self._layers.values():
                layer.scaling["default"] = tenant.lora.alpha / tenant.lora.rank
            self._resident = tenant
        return tenant

    def _logprobs(self, datums: Sequence[Datum]) -> Tensor:
        """Returns the flat `[targets]` logprobs of all datums. A rank has the gradient only of its sequence shard."""
        batch = self._pack([_with_target_after_each_token(datum.tokens) for datum in datums])
        empty = torch.zeros(0, dtype=torch.long)
        widths = [torch.full([len(datum.tokens)], datum.targets.size // len(datum.tokens)) for datum in datums]
        targets_per_token = torch.cat([empty, *widths])
        target_ids = torch.cat([empty, *(torch.tensor(datum.targets).flatten() for datum in datums)])
        # Each token's position in this rank's sequence shard, or -1 if it lies in another.
        positions = torch.full([len(targets_per_token)], -1)
        local_tokens, local_positions = torch.stack([batch.target_indices, batch.sources]).cpu()
        positions[local_tokens] = local_positions
        sources = positions.repeat_interleave(targets_per_token)
        local_targets = (sources >= 0).nonzero()[:, 0]
        local = self._any_targets(batch, sources[local_targets], target_ids[local_targets])
        logprobs = local.new_zeros(len(target_ids)).index_put(tuple(to_device(self._device, local_targets)), local)
        if self._parallel.sp_group and datums:
            of_all_shards = logprobs.detach().clone()
            dist.all_reduce(of_all_shards, group=self._parallel.sp_group)
            logprobs = of_all_shards + (logprobs - logprobs.detach())
        return logprobs


def _local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, which shares its memory."""
    return tensor.detach().to_local()


def _gather_unpadded(sharded: Mapping[str, Any], lora_rank: int) -> dict[str, Tensor]:
    """Gathers an adapter's tensors on rank 0, without the rows of A and the columns of B beyond `lora_rank`."""
    unpadded = {}
    for name, tensor in gathered(sharded).items():
        corner = tensor[:lora_rank] if ".lora_A." in name else tensor[:, :lora_rank]
        unpadded[name] = corner.contiguous()
    return unpadded


def _with_target_after_each_token(tokens: list[int]) -> Sample:
    """Returns a sample in which every token is a source. Its targets' ids are not read."""
    reply = Reply(token_ids=[*tokens[1:], 0], logprobs=[0.0] * len(tokens), versions=[], kept=None, finish_reason="")
    return Sample(branches=[[Turn(tokens[:1], reply)]], advantage=0.0, token_weight=0.0)

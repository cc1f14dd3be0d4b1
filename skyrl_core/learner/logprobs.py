"""The logprobs of a batch's targets, a chunk at a time, so that `[targets, vocabulary]` never exists.

A target's *kept set* is its sampling mask: the tokens that top-k and top-p left the engine to draw from. The learner
normalises over the same set, so that both mean the same distribution.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from skyrl_core.cpu_linear import linear
from skyrl_core.kept_sets import KeptSet, bitmaps
from skyrl_core.learner.packing import NOT_KEPT, PackedBatch
from skyrl_core.learner.router_replay import RouterReplay
from skyrl_core.learner.sharding import unsharded_runner
from skyrl_core.learner.transfer import to_device

Head = Callable[[Tensor, Tensor | None], Tensor]
"""Maps `[rows, features]` to the logits of the given `[rows, ids]`, or with None to `[rows, vocabulary]`."""
Kept = Tensor | list[KeptSet] | None
"""Each row's kept set: as padded `[rows, ids]`, or as stored, to be unpacked a chunk at a time. None keeps all."""


@dataclass(frozen=True)
class HeadSettings:
    """How logprobs are computed from the model's last hidden state."""

    temperature: float = 1.0
    chunk_bytes: int = 2**28
    """The most memory that one chunk's logits take, in fp32."""
    is_linear: bool = True
    """The logits are the last hidden state times one weight, perhaps soft-capped. Otherwise the model makes them."""


class TargetLogprobs(NamedTuple):
    """What a model says of a batch's targets. Each field is `[targets]`, in fp32 and at the sampling temperature."""

    logprobs: Tensor
    """The logprobs under the truncated distribution that the engine drew from."""
    entropy: Tensor
    """The entropy of that distribution, without a gradient."""
    full_logprobs: Tensor
    """The logprobs over the full vocabulary, or perhaps 0 unless they were asked for.

    The regularisers use these: once top-p keeps one token, the truncated distribution has no gradient left.
    """
    full_entropy: Tensor
    """The entropy over the full vocabulary, on the same condition."""


class LogprobModel:
    """A sharded language model as a function from a packed batch to its targets' logprobs."""

    def __init__(self, model: Any, settings: HeadSettings, replay: RouterReplay | None = None) -> None:
        self.model = model
        self.replay = replay
        self._settings = settings
        self._run_unsharded = unsharded_runner(model)

    def __call__(self, batch: PackedBatch, *, full_vocabulary: bool) -> TargetLogprobs:
        """Runs the model. Without `full_vocabulary`, a linear head computes only the kept tokens' logits."""
        with self.replay.following(batch) if self.replay else nullcontext():
            return self._run_unsharded(partial(self._forward, batch, full_vocabulary))

    def _forward(self, batch: PackedBatch, full_vocabulary: bool) -> TargetLogprobs:
        features = head_features(self.model, batch, self._settings)
        weight = self.model.get_output_embeddings().weight  # [vocabulary, hidden]
        head: Head = select_logits
        row_size = weight.shape[0]
        if self._settings.is_linear:
            head = partial(linear_head, weight, soft_cap_of(self.model))
            if batch.kept_ids is not None and not full_vocabulary:
                row_size = batch.kept_ids.shape[1] * features.shape[1]  # the kept tokens' rows of the weight
        kept = batch.kept_ids if batch.kept_sets is None else batch.kept_sets
        return chunked_logprobs(head, features, batch.target_ids, kept, self._settings, row_size, full_vocabulary)


def head_features(model: Any, batch: PackedBatch, settings: HeadSettings) -> Tensor:
    """Runs the model as far as chunking allows, and returns its output at the batch's sources.

    That is `[targets, hidden]` before a linear head, and `[targets, vocabulary]` where the model makes its own logits.
    """
    if settings.is_linear:
        return batch.at_sources(model.get_decoder()(**batch.model_inputs).last_hidden_state)

    def keep_only_sources(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        return batch.at_sources(inputs[0])[None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_only_sources):
        return model.forward(**batch.model_inputs).logits[0]


def soft_cap_of(model: Any) -> float | None:
    """Returns the bound that a model such as Gemma puts on its logits."""
    return getattr(model.config.get_text_config(), "final_logit_softcapping", None)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """Squashes the logits into (-cap, cap), if there is a cap."""
    return (logits / cap).tanh() * cap if cap else logits


def linear_head(weight: Tensor, cap: float | None, hidden: Tensor, ids: Tensor | None) -> Tensor:
    """Is a `Head` once `weight` and `cap` are bound. With ids, it reads only their rows of the weight."""
    if ids is None:
        return soft_capped(linear(hidden, weight), cap)
    return soft_capped((embedding(ids, weight) @ hidden[:, :, None])[:, :, 0], cap)


def select_logits(logits: Tensor, ids: Tensor | None) -> Tensor:
    """Is the `Head` for features that already are `[rows, vocabulary]` logits."""
    return logits if ids is None else logits.gather(1, ids)


def map_chunks[T](compute: Callable[[Tensor, slice], T], features: Tensor, row_size: int, chunk_bytes: int) -> list[T]:
    """Calls `compute(features[rows], rows)` for consecutive slices of rows, each of which takes `row_size` floats.

    Where there are several chunks, the backward pass computes each again, so that only one is ever in memory.
    """
    size = max(chunk_bytes // (4 * row_size), 1)
    if len(features) <= size:
        return [compute(features, slice(0, size))]
    results = []
    for index, chunk in enumerate(features.split(size)):
        rows = slice(index * size, (index + 1) * size)
        results.append(checkpoint(compute, chunk, rows, use_reentrant=False, preserve_rng_state=False))
    return results


def chunked_logprobs(
    head: Head,
    features: Tensor,  # [targets, features]
    target_ids: Tensor,  # [targets]
    kept: Kept,
    settings: HeadSettings,
    row_size: int,
    full_vocabulary: bool,
) -> TargetLogprobs:
    """Applies the head and the softmax in chunks. `row_size` is how many floats the head takes for one target."""

    def compute(chunk: Tensor, rows: slice) -> TargetLogprobs:
        chunk_kept = None if kept is None else kept[rows]
        found = _chunk_logprobs(head, chunk, target_ids[rows], chunk_kept, settings.temperature, full_vocabulary)
        return _with_one_gradient(found) if full_vocabulary and len(chunk) < len(features) else found

    chunks = map_chunks(compute, features, row_size, settings.chunk_bytes)
    if len(chunks) == 1:
        return chunks[0]
    return TargetLogprobs(*map(torch.cat, zip(*chunks, strict=True)))


def _with_one_gradient(found: TargetLogprobs) -> TargetLogprobs:
    """Makes the backward pass visit all of a chunk's results, also those that the loss does not use.

    What is computed again for a result is freed only by that visit, so otherwise all chunks' logits would pile up.
    """
    logprobs, full_logprobs, full_entropy = torch.stack([found.logprobs, found.full_logprobs, found.full_entropy])
    return TargetLogprobs(logprobs, found.entropy, full_logprobs, full_entropy)


def _chunk_logprobs(
    head: Head, features: Tensor, target_ids: Tensor, kept: Kept, temperature: float, full_vocabulary: bool
) -> TargetLogprobs:
    full_logprobs = full_entropy = torch.zeros(len(target_ids), device=target_ids.device)
    kept_ids = kept.clamp(min=0) if isinstance(kept, Tensor) else None
    logits = head(features, None if full_vocabulary else kept_ids).float() / temperature
    if full_vocabulary or kept is None:
        distribution = logits.log_softmax(-1)  # [rows, vocabulary]
        del logits  # or the entropy would make a fourth tensor of this size
        full_logprobs = distribution.gather(1, target_ids[:, None])[:, 0]
        with torch.set_grad_enabled(full_vocabulary and torch.is_grad_enabled()):
            full_entropy = -(distribution.exp() * distribution).sum(-1)
        if kept is None:
            return TargetLogprobs(full_logprobs, full_entropy.detach(), full_logprobs, full_entropy)
        logits = select_logits(distribution, kept_ids)

    if isinstance(kept, Tensor):  # the logits are [rows, ids]
        dropped = kept == NOT_KEPT
        target_columns = (kept == target_ids[:, None]).int().argmax(-1)
    else:  # they are [rows, vocabulary]
        dropped = _dropped_tokens(kept, logits.shape[1], logits.device)
        target_columns = target_ids
    truncated = logits.masked_fill(dropped, -torch.inf).log_softmax(-1)
    return TargetLogprobs(
        logprobs=truncated.gather(1, target_columns[:, None])[:, 0],
        entropy=torch.special.entr(truncated.detach().exp()).sum(-1),
        full_logprobs=full_logprobs,
        full_entropy=full_entropy,
    )


def _dropped_tokens(sets: list[KeptSet], vocabulary: int, device: torch.device) -> Tensor:
    """Returns `[rows, vocabulary]`, true for the tokens that truncation took away. It travels to the device as bits."""
    (packed,) = to_device(device, torch.from_numpy(bitmaps(sets, vocabulary)))
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=device)
    return ((packed[:, :, None] & bits) == 0).flatten(1)[:, :vocabulary]

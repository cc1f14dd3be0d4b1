"""What a model makes of a batch's targets, at the sampling temperature. Every result is `[targets]` and fp32."""

import torch
from torch import Tensor

from skyrl_core.learner.packing import NOT_KEPT, PackedBatch


def target_logits(model: torch.nn.Module, batch: PackedBatch) -> Tensor:
    """`[targets, vocabulary]`, in the model's dtype."""
    return model(
        input_ids=batch.input_ids[None],
        position_ids=batch.position_ids[None],
        packed_lengths=batch.lengths,
        logits_to_keep=batch.sources,
        use_cache=False,
    ).logits[0]


def as_sampled(logits: Tensor, batch: PackedBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """The logprob, and the entropy without a gradient, under the distribution that the engine drew from."""
    chosen = logits.gather(1, batch.target_ids[:, None])[:, 0].float() / temperature
    if batch.kept_ids is None:
        candidates = logits.float() / temperature
    else:
        candidates = logits.gather(1, batch.kept_ids.clamp(min=0)).float() / temperature
        candidates = candidates.masked_fill(batch.kept_ids == NOT_KEPT, -torch.inf)
    with torch.no_grad():
        entropy = torch.special.entr(candidates.softmax(-1)).sum(-1)
    return chosen - candidates.logsumexp(-1), entropy


def over_vocabulary(logits: Tensor, batch: PackedBatch, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
    """The logprob and, if asked for, the entropy, without truncation.

    The KL and entropy terms need this: once top-p keeps a single token, they would have no gradient left.
    """
    logprobs = (logits.float() / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, batch.target_ids[:, None])[:, 0]
    return chosen, -(logprobs.exp() * logprobs).sum(-1) if entropy else torch.zeros_like(chosen)

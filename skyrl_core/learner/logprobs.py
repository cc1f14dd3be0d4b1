"""The policy's logprobs, under the distribution that the engine sampled from."""

import torch
from torch import Tensor

from skyrl_core.learner.packing import NOT_KEPT, PackedBatch


def target_logprobs(model: torch.nn.Module, batch: PackedBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns each target's logprob and the entropy at its position, both `[targets]` and fp32."""
    logits = model(
        input_ids=batch.input_ids[None],
        position_ids=batch.position_ids[None],
        packed_lengths=batch.lengths,
        logits_to_keep=batch.sources,
        use_cache=False,
    ).logits[0]
    chosen = logits.gather(1, batch.target_ids[:, None])[:, 0].float() / temperature
    if batch.kept_ids is None:
        candidates = logits.float() / temperature
    else:
        candidates = logits.gather(1, batch.kept_ids.clamp(min=0)).float() / temperature
        candidates = candidates.masked_fill(batch.kept_ids == NOT_KEPT, -torch.inf)
    with torch.no_grad():
        entropy = torch.special.entr(candidates.softmax(-1)).sum(-1)
    return chosen - candidates.logsumexp(-1), entropy

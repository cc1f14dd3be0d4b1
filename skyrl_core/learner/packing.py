"""Episodes as one flat row of tokens, with a separate list of what to predict.

The model sees only `input_ids`, `position_ids` and `lengths`. The loss sees only targets, each of which points at the
position that predicts it. So the row's layout can change without touching the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skyrl_core.trajectory import Branch

NOT_KEPT = -1


@dataclass(frozen=True)
class Sample:
    """An episode, ready to train."""

    branches: list[Branch]
    advantage: float
    token_weight: float
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    start_logprobs: Tensor | None = None
    """The policy's at the start of the step, where an update has changed it since."""
    reference_logprobs: Tensor | None = None

    @property
    def targets(self) -> int:
        return sum(len(turn.reply.token_ids) for branch in self.branches for turn in branch)


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    lengths: list[int]  # of the sequences in the row
    sources: Tensor  # [targets], positions in the row
    target_ids: Tensor  # [targets]
    kept_ids: Tensor | None  # [targets, widest set], padded with NOT_KEPT
    sampler_logprobs: Tensor  # [targets]
    advantages: Tensor  # [targets]
    weights: Tensor  # [targets], as are the rest
    kl_weights: Tensor
    entropy_weights: Tensor
    start_logprobs: Tensor | None
    reference_logprobs: Tensor | None


def pack(samples: Sequence[Sample], device: torch.device) -> PackedBatch:
    """With no samples, the row is one token without targets: it keeps a rank in step with the others."""
    tokens: list[int] = []
    lengths: list[int] = []
    sources: list[int] = []
    kept: list[list[int]] = []
    logprobs: list[float] = []
    for sample in samples:
        for branch in sample.branches:
            start = len(tokens)
            for turn in branch:
                tokens += turn.context_ids
                assert len(tokens) > start, "a reply has a prompt"
                count = len(turn.reply.token_ids)
                sources += range(len(tokens) - 1, len(tokens) - 1 + count)
                tokens += turn.reply.token_ids
                kept += turn.reply.kept or []
                logprobs += turn.reply.logprobs
            lengths.append(len(tokens) - start)
    if not tokens:
        tokens, lengths = [0], [1]
    assert len(kept) in (0, len(sources)), "kept sets are recorded for every token or for none"
    width = max(map(len, kept), default=0)

    def integers(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    def floats(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    def for_each_target(values: list[float]) -> Tensor:
        return floats(values).repeat_interleave(integers([sample.targets for sample in samples]))

    def joined(scores: list[Tensor | None]) -> Tensor | None:
        known = [tensor for tensor in scores if tensor is not None]
        assert len(known) in (0, len(scores)), "every sample is scored, or none"
        return torch.cat(known).to(device) if known else None

    input_ids, source_positions = integers(tokens), integers(sources)
    return PackedBatch(
        input_ids=input_ids,
        position_ids=torch.cat([torch.arange(length, device=device) for length in lengths]),
        lengths=lengths,
        sources=source_positions,
        target_ids=input_ids[source_positions + 1],
        kept_ids=integers([ids + [NOT_KEPT] * (width - len(ids)) for ids in kept]) if kept else None,
        sampler_logprobs=floats(logprobs),
        advantages=for_each_target([sample.advantage for sample in samples]),
        weights=for_each_target([sample.token_weight for sample in samples]),
        kl_weights=for_each_target([sample.kl_weight for sample in samples]),
        entropy_weights=for_each_target([sample.entropy_weight for sample in samples]),
        start_logprobs=joined([sample.start_logprobs for sample in samples]),
        reference_logprobs=joined([sample.reference_logprobs for sample in samples]),
    )

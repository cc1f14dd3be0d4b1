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
    weights: Tensor  # [targets]


def pack(samples: Sequence[Sample], device: torch.device) -> PackedBatch:
    """With no samples, the row is one token without targets: it keeps a rank in step with the others."""
    tokens: list[int] = []
    lengths: list[int] = []
    sources: list[int] = []
    kept: list[list[int]] = []
    logprobs: list[float] = []
    advantages: list[float] = []
    weights: list[float] = []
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
                advantages += [sample.advantage] * count
                weights += [sample.token_weight] * count
            lengths.append(len(tokens) - start)
    if not tokens:
        tokens, lengths = [0], [1]
    assert len(kept) in (0, len(sources)), "kept sets are recorded for every token or for none"
    width = max(map(len, kept), default=0)

    def integers(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    def floats(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    input_ids, source_positions = integers(tokens), integers(sources)
    return PackedBatch(
        input_ids=input_ids,
        position_ids=torch.cat([torch.arange(length, device=device) for length in lengths]),
        lengths=lengths,
        sources=source_positions,
        target_ids=input_ids[source_positions + 1],
        kept_ids=integers([ids + [NOT_KEPT] * (width - len(ids)) for ids in kept]) if kept else None,
        sampler_logprobs=floats(logprobs),
        advantages=floats(advantages),
        weights=floats(weights),
    )

"""Packs episodes into one flat row of tokens, with a separate list of what to predict.

The model sees only the row. The loss sees only targets, each of which points at its source: the position that predicts
it. So episodes can share positions, and keep their own advantages and weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, all_reduce

from skyrl_core.kept_sets import KeptSet
from skyrl_core.learner.attention import Segments
from skyrl_core.learner.prefix_tree import Row, lay_out
from skyrl_core.learner.routed_rows import RecordedExperts
from skyrl_core.learner.transfer import to_device
from skyrl_core.trajectory import Branch, TeacherTerm

NOT_KEPT = -1
"""The padding of `PackedBatch.kept_ids`."""
Form = Literal["tree", "packed", "padded"]
"""One row with shared prefixes, one row without, or a row for each sequence, which any model can run."""
ALL_BRANCHES = slice(None)
_PER_TOKEN_FIELDS = ("input_ids", "position_ids", "is_real", "routed_experts")


@dataclass(frozen=True)
class Sample:
    """An episode, ready to train. Every tensor is `[targets]`, and `Learner.precompute` adds those that are needed."""

    branches: list[Branch]
    advantage: float | Tensor
    """One number for all its targets, or one for each."""
    token_weight: float
    """The weight of each of its targets in the policy loss. The next two are those in the regularisers."""
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    start_logprobs: Tensor | None = None
    """The policy's logprobs at the start of the step, where an update has changed it since."""
    reference_logprobs: Tensor | None = None
    start_values: Tensor | None = None
    """The critic's values at the start of the step."""
    returns: Tensor | None = None
    """What the critic is trained to predict."""
    teacher: TeacherTerm | None = None
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """What else is known of each target, by name."""

    @property
    def num_targets(self) -> int:
        """The number of tokens that the episode sampled, over all its branches."""
        return sum(len(turn.reply.token_ids) for branch in self.branches for turn in branch)


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch as tensors on the device. It may be only a part: some branches, or a sequence shard."""

    # The model's inputs. Each tensor is [rows, tokens], with one row unless the form is "padded".
    input_ids: Tensor
    position_ids: Tensor
    is_real: Tensor  # false for padding
    segments: Segments | None  # None for padded rows
    routed_experts: Tensor | None  # [rows, tokens, layers, top_k], where the engines recorded any

    # What to predict. Each tensor from here on is [targets], but for `kept_ids`.
    sources: Tensor  # positions in the flattened rows
    target_ids: Tensor
    kept_ids: Tensor | None  # [targets, widest set], padded with NOT_KEPT
    kept_sets: list[KeptSet] | None  # in place of `kept_ids` where any set is too wide to list

    # What the losses read.
    sampler_logprobs: Tensor
    advantages: Tensor
    loss_weights: Tensor
    kl_weights: Tensor
    entropy_weights: Tensor
    start_logprobs: Tensor | None
    reference_logprobs: Tensor | None
    start_values: Tensor | None
    returns: Tensor | None

    # Where each target belongs in the whole micro-batch.
    target_indices: Tensor  # its index among all targets
    sample_indices: Tensor  # the index of its sample
    sample_sizes: list[int]  # each sample's number of targets, over all parts

    # The [samples] results of the calls of `episode_mean`: those so far, and any known from the whole micro-batch.
    found_means: list[Tensor] = field(default_factory=list)
    given_means: Sequence[Tensor] = ()

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The keyword arguments of the model's forward pass."""
        inputs: dict[str, Any] = {"input_ids": self.input_ids, "use_cache": False}
        if self.segments:
            inputs |= {"position_ids": self.position_ids, "segments": self.segments}
        return inputs

    def at_sources(self, hidden: Tensor) -> Tensor:
        """Selects from `[rows, tokens, size]` the `[targets, size]` that predict the targets."""
        return hidden.flatten(0, 1).index_select(0, self.sources)

    def episode_mean(self, numbers: Tensor, sp_group: ProcessGroup | None = None) -> Tensor:
        """Replaces each of `[targets]` with its episode's mean, without a gradient. It is a collective of the group."""
        if self.given_means:
            (means,) = to_device(numbers.device, self.given_means[len(self.found_means)])
        else:
            means = self._sample_means(numbers, sp_group)
        self.found_means.append(means)
        return means[self.sample_indices].to(numbers.dtype)

    def _sample_means(self, numbers: Tensor, sp_group: ProcessGroup | None) -> Tensor:
        sums = numbers.new_zeros(len(self.sample_sizes), dtype=torch.float64)
        sums.index_add_(0, self.sample_indices, numbers.detach().double())
        if sp_group and self.sample_sizes:
            all_reduce(sums, group=sp_group)
        (sizes,) = to_device(sums.device, torch.tensor(self.sample_sizes, dtype=torch.float64))
        return sums / sizes

    def to(self, device: torch.device) -> "PackedBatch":
        """Returns a batch that is on the host with its tensors on the device. It does not wait for the copy."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = dict(zip(tensors, to_device(device, *tensors.values()), strict=True))
        return replace(self, **moved)

    def sequence_shard(self, sp_rank: int, sp_size: int, sources: list[int]) -> "PackedBatch":
        """Returns one of `sp_size` equal parts of the row, with the targets whose `sources` lie in it."""
        length = self.input_ids.shape[1] // sp_size
        local_targets = [target for target, source in enumerate(sources) if source // length == sp_rank]
        indices = torch.tensor(local_targets, dtype=torch.long)
        shard: dict[str, Any] = {}
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if name in _PER_TOKEN_FIELDS and value is not None:
                shard[name] = value[:, sp_rank * length : (sp_rank + 1) * length]
            elif isinstance(value, Tensor):
                shard[name] = value[indices]
        shard["sources"] = shard["sources"] % length
        if self.kept_sets is not None:
            shard["kept_sets"] = [self.kept_sets[target] for target in local_targets]
        return replace(self, **shard)


def pack(
    samples: Sequence[Sample],
    device: torch.device,
    form: Form = "tree",
    sp_group: ProcessGroup | None = None,
    branches: slice = ALL_BRANCHES,
) -> PackedBatch:
    """Packs a micro-batch. The ranks of `sp_group` pass the same samples, and each gets its sequence shard.

    With no samples, the row is one token without targets, which keeps a rank in step with the others. `branches`
    selects a run of the samples' branches.
    """
    every_branch = [branch for sample in samples for branch in sample.branches]
    flat = _FlatSamples.of(every_branch[branches])
    sequences = flat.sequences or [[0]]
    if form == "padded":
        row, is_real = _lay_out_padded(sequences)
        segments = None
    else:
        row, is_real = _lay_out_packed(sequences, form == "tree", sp_group.size() if sp_group else 1)
        segments = Segments(row.lengths, row.ancestors, device, sp_group)
    if not flat.sequences:
        is_real = [False] * len(is_real)
    num_rows = len(sequences) if form == "padded" else 1
    tokens, routed = flat.experts.separate(row)
    sources = [row.places[index][position] for index, positions in enumerate(flat.sources) for position in positions]
    assert len(flat.kept) in (0, len(sources)), "kept sets are recorded for every token or for none"
    kept_ids = _padded_ids(flat.kept)
    sizes = [sample.num_targets for sample in samples]
    skipped = sum(len(turn.reply.token_ids) for branch in every_branch[: branches.start or 0] for turn in branch)
    targets = slice(skipped, skipped + len(sources))

    def integers(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long)

    def per_target(values: Sequence[float | Tensor]) -> Tensor:
        parts = [torch.zeros(0)]
        for value, size in zip(values, sizes, strict=True):
            parts.append(torch.as_tensor(value, dtype=torch.float32).expand(size))
        return torch.cat(parts)[targets]

    def if_precomputed(values: list[Tensor | None]) -> Tensor | None:
        known = [value for value in values if value is not None]
        assert len(known) in (0, len(values)), "every sample has it, or none"
        return torch.cat(known)[targets].float() if known else None

    batch = PackedBatch(
        input_ids=integers(tokens).view(num_rows, -1),
        position_ids=integers(row.depths).view(num_rows, -1),
        is_real=integers(is_real).view(num_rows, -1).bool(),
        segments=segments,
        routed_experts=None if routed is None else torch.from_numpy(routed).unflatten(0, (num_rows, -1)),
        sources=integers(sources),
        target_ids=integers(flat.target_ids),
        kept_ids=integers(kept_ids) if kept_ids else None,
        kept_sets=flat.kept if kept_ids is None else None,
        sampler_logprobs=torch.tensor(flat.sampler_logprobs, dtype=torch.float32),
        advantages=per_target([sample.advantage for sample in samples]),
        loss_weights=per_target([sample.token_weight for sample in samples]),
        kl_weights=per_target([sample.kl_weight for sample in samples]),
        entropy_weights=per_target([sample.entropy_weight for sample in samples]),
        start_logprobs=if_precomputed([sample.start_logprobs for sample in samples]),
        reference_logprobs=if_precomputed([sample.reference_logprobs for sample in samples]),
        start_values=if_precomputed([sample.start_values for sample in samples]),
        returns=if_precomputed([sample.returns for sample in samples]),
        target_indices=torch.arange(targets.start, targets.stop),
        sample_indices=integers([index for index, size in enumerate(sizes) for _ in range(size)][targets]),
        sample_sizes=sizes,
    )
    if sp_group:
        batch = batch.sequence_shard(sp_group.rank(), sp_group.size(), sources)
    return batch.to(torch.device(device))


def sequences_of(samples: Sequence[Sample]) -> list[list[int]]:
    """Returns each branch as `pack` lays it out. Branches can share a row's positions as far as these are equal."""
    return _FlatSamples.of([branch for sample in samples for branch in sample.branches]).sequences


@dataclass
class _FlatSamples:
    """The samples' branches as token sequences, and their sampled tokens as one list of targets."""

    sequences: list[list[int]] = field(default_factory=list)
    sources: list[list[int]] = field(default_factory=list)
    """For each sequence, the positions just before its sampled tokens."""
    target_ids: list[int] = field(default_factory=list)
    kept: list[KeptSet] = field(default_factory=list)
    sampler_logprobs: list[float] = field(default_factory=list)
    experts: RecordedExperts = field(default_factory=RecordedExperts)

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> "_FlatSamples":
        flat = cls()
        for branch in branches:
            flat.add(branch)
        return flat

    def add(self, branch: Branch) -> None:
        tokens: list[int] = []
        sources: list[int] = []
        for turn in branch:
            tokens += turn.context_ids
            assert tokens, "a reply has a prompt"
            sources += range(len(tokens) - 1, len(tokens) - 1 + len(turn.reply.token_ids))
            tokens += turn.reply.token_ids
            self.target_ids += turn.reply.token_ids
            self.kept += turn.reply.kept or []
            self.sampler_logprobs += turn.reply.logprobs
        self.sequences.append(self.experts.labelled(tokens[:-1], branch))  # the last token predicts nothing
        self.sources.append(sources)


def _lay_out_padded(sequences: list[list[int]]) -> tuple[Row, list[bool]]:
    """Pads each sequence at its end, where a causal model needs no mask for it. Also says which tokens are real."""
    longest = max(map(len, sequences))
    row = lay_out([sequence + [0] * (longest - len(sequence)) for sequence in sequences], share=False)
    return row, [position < len(sequence) for sequence in sequences for position in range(longest)]


def _lay_out_packed(sequences: list[list[int]], share_prefixes: bool, sp_size: int) -> tuple[Row, list[bool]]:
    """Pads the one row to a multiple of `sp_size`. Also says which tokens are real."""
    row = lay_out(sequences, share=share_prefixes)
    is_real = [True] * len(row.tokens)
    if padding := -len(row.tokens) % sp_size:
        row.add_segment([0] * padding, depth=0, ancestors=())
        is_real += [False] * padding
    return row, is_real


def _padded_ids(kept: list[KeptSet]) -> list[list[int]] | None:
    """Returns the sets as equally long lists, or None if any is too wide to have been stored as a list."""
    listed = [ids for ids in kept if isinstance(ids, list)]
    if len(listed) < len(kept):
        return None
    width = max(map(len, listed), default=0)
    return [ids + [NOT_KEPT] * (width - len(ids)) for ids in listed]

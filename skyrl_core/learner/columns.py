"""The named columns that a loss can read, each of which has one entry for every token of a micro-batch."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from skyrl_core.errors import RunError
from skyrl_core.learner.packing import PackedBatch, Sample
from skyrl_core.learner.transfer import to_device
from skyrl_core.trajectory import REFERENCE_LOGPROBS, TEACHER_LOGPROBS

IS_REASONING = "is_reasoning"
STUDENT_LOGPROBS = "student_logprobs"
HAS_TEACHER = "has_teacher"
TEACHER_COLUMNS = (TEACHER_LOGPROBS, STUDENT_LOGPROBS, HAS_TEACHER)
_OF_EVERY_RUN = ("token_ids", "turn", "sampler_logprobs")
_FLAGS = (IS_REASONING, HAS_TEACHER)


class MissingColumnError(RunError, KeyError):
    """A loss has asked for a column that this run does not have."""

    __str__ = RunError.__str__  # `KeyError` would put the message in quotes


class TokenColumns(Mapping[str, Tensor]):
    """The columns of this rank's targets. Each is made when it is asked for, and exists in an empty batch too."""

    def __init__(self, batch: PackedBatch, samples: Sequence[Sample], further_names: Sequence[str]) -> None:
        """`further_names` are the columns that every sample of this run has."""
        self._batch = batch
        self._samples = samples
        self._names = (*_OF_EVERY_RUN, *further_names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise MissingColumnError(f"This run's tokens have no column {name!r}. They have {', '.join(self._names)}")
        batch = self._batch
        if name == "token_ids":
            return batch.target_ids
        if name == "sampler_logprobs":
            return batch.sampler_logprobs
        if name == REFERENCE_LOGPROBS:
            return torch.zeros_like(batch.advantages) if batch.reference_logprobs is None else batch.reference_logprobs
        if name == "turn":
            parts = [torch.repeat_interleave(torch.tensor(turn_sizes(sample))) for sample in self._samples]
            return self._of_targets(parts, torch.long)
        parts = [sample.columns[name] for sample in self._samples]
        return self._of_targets(parts, torch.bool if name in _FLAGS else torch.float32)

    def _of_targets(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Joins the samples' values, and selects those of this rank's sequence shard."""
        indices = self._batch.target_indices
        (column,) = to_device(indices.device, torch.cat([torch.zeros(0, dtype=dtype), *parts]).to(dtype))
        return column[indices]


def given_column(samples: Sequence[Sample], name: str) -> list[Tensor]:
    """Returns each sample's logprobs from a model that has scored it elsewhere."""
    if any(name not in sample.columns for sample in samples):
        raise RunError(
            f"The batch has no {name}: it was scored without that model. Put the model on the learner's ranks"
        )
    return [sample.columns[name] for sample in samples]


def turn_sizes(sample: Sample) -> list[int]:
    """Returns the number of sampled tokens in each of the sample's turns."""
    return [len(turn.reply.token_ids) for branch in sample.branches for turn in branch]

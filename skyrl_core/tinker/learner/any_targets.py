"""Logprobs of any ids at any positions, over the full vocabulary and through a head that may have an adapter."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from skyrl_core.learner.logprobs import HeadSettings, head_features, map_chunks, soft_cap_of, soft_capped
from skyrl_core.learner.packing import PackedBatch
from skyrl_core.learner.sharding import unsharded_runner
from skyrl_core.learner.transfer import to_device


class AnyTargetModel:
    """A sharded language model as a function from a packed row, and the ids to look up in it, to their logprobs."""

    def __init__(self, model: Any, settings: HeadSettings) -> None:
        self._model = model
        self._settings = settings
        self._run_unsharded = unsharded_runner(model)

    def __call__(self, batch: PackedBatch, sources: Tensor, target_ids: Tensor) -> Tensor:
        """Returns the logprob of each id after its position in `sources`. All three are `[targets]`.

        `sources` and `target_ids` are on the host, which sorts them into chunks without waiting for the device.
        """
        # The head runs once for a position, however many targets read it.
        positions, target_rows = sources.unique(return_inverse=True)
        (positions,) = to_device(batch.sources.device, positions)
        return self._run_unsharded(partial(self._forward, replace(batch, sources=positions), target_rows, target_ids))

    def _forward(self, batch: PackedBatch, target_rows: Tensor, target_ids: Tensor) -> Tensor:
        def compute(chunk: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            """Returns the indices of the targets that read these rows, and their logprobs."""
            own = ((target_rows >= rows.start) & (target_rows < rows.stop)).nonzero()[:, 0]
            indices, chunk_rows, ids = to_device(chunk.device, own, target_rows[own] - rows.start, target_ids[own])
            distribution = self._logits(chunk).float().log_softmax(-1)  # [rows, vocabulary]
            return indices, distribution[chunk_rows, ids]

        features = head_features(self._model, batch, self._settings)
        vocabulary = self._model.get_output_embeddings().weight.shape[0]
        logprobs = torch.zeros(len(target_ids), device=features.device)
        for indices, chunk_logprobs in map_chunks(compute, features, vocabulary, self._settings.chunk_bytes):
            logprobs = logprobs.index_put((indices,), chunk_logprobs)
        return logprobs

    def _logits(self, features: Tensor) -> Tensor:
        if not self._settings.is_linear:
            return features
        # Through the module and not its weight, so that its adapter acts.
        return soft_capped(self._model.get_output_embeddings()(features), soft_cap_of(self._model))

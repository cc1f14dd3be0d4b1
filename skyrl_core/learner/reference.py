"""One rank of a reference model that has GPUs of its own."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

import torch

from skyrl_core.learner.distillation import full_logprobs
from skyrl_core.learner.fast_paths import choose_fast_paths
from skyrl_core.learner.learner import LearnerSettings
from skyrl_core.learner.logprobs import LogprobModel
from skyrl_core.learner.packing import Sample, pack
from skyrl_core.learner.parallel import ParallelContext
from skyrl_core.learner.router_replay import RouterReplay
from skyrl_core.learner.sharding import load_sharded, reshard
from skyrl_core.learner.spreading import in_step, spread
from skyrl_core.trajectory import Episode


class ReferenceScorer:
    """A shard of the frozen model, which gives the logprobs that a reference on the learner's ranks would."""

    def __init__(self, settings: LearnerSettings) -> None:
        assert settings.reference
        self._settings = settings
        self._device = torch.device(settings.device)
        model = load_sharded(
            settings.reference,
            settings.device,
            trainable=False,
            checkpointing=False,
            packed=settings.form != "padded",
            timeout_sec=settings.timeout_sec,
        )
        self._parallel = ParallelContext(self._device, 1, settings.timeout_sec)
        run = partial(full_logprobs, LogprobModel(model, settings.head))
        self.fast_paths = choose_fast_paths({model: run}, settings, self._parallel)
        replay = RouterReplay(model, settings.device) if settings.reference_replays else None
        self._model = LogprobModel(model, settings.head, replay)

    @torch.no_grad()
    def logprobs(self, episodes: Sequence[Episode]) -> list[list[float]]:
        """Returns each episode's logprob of every sampled token. It is a collective, and ranks may bring any number."""
        samples = [Sample(episode.branches, advantage=0.0, token_weight=0.0) for episode in episodes]
        settings = self._settings
        size = settings.forward_batch_size
        passes = []
        for start in range(0, len(samples), size):
            passes += spread(samples[start : start + size], settings.max_forward_tokens, settings.form)
        found = [torch.zeros(0, device=self._device)]
        for each in in_step(passes, self._parallel):
            batch = pack(each.samples, self._device, settings.form, branches=each.branches)
            found.append(full_logprobs(self._model, batch))
            reshard(self._model.model)
        logprobs = iter(torch.cat(found).tolist())
        return [list(islice(logprobs, sample.num_targets)) for sample in samples]

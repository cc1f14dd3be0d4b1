"""The ranks of a reference model that has GPUs of its own, and the driver's end of them."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from skyrl_core.placement.layout import Layout
from skyrl_core.placement.roles import Roles
from skyrl_core.runtime.clients import remote
from skyrl_core.runtime.learner_actor import RankActor, StartReport, collective
from skyrl_core.runtime.learner_group import LearnerGroup
from skyrl_core.storage.scored_groups import ScoringRequest, trained_episodes, write_scored
from skyrl_core.storage.spool import read_group
from skyrl_core.trajectory import REFERENCE_LOGPROBS


def reference_layout(layout: Layout) -> Layout:
    """Returns the layout as the reference's ranks see it: they meet only each other."""
    return replace(layout, roles=Roles(learner=layout.roles.reference))


class ReferenceActor(RankActor):
    """One process of the reference model. It meets its peers as a learner's rank does, and only scores."""

    @collective
    def start(self, host: str, port: int) -> StartReport:
        """Meets the other ranks, and loads the reference."""
        from skyrl_core.learner.reference import ReferenceScorer
        from skyrl_core.runtime.learner_settings import reference_settings

        self._join_ranks(host, port)
        self._scorer = ReferenceScorer(reference_settings(self._config, self._model, self._layout.device))
        paths = self._scorer.fast_paths
        return StartReport(paths.summary(), paths.notices)

    @collective
    def score(self, request: ScoringRequest | None) -> None:
        """Writes a group with the reference's logprobs. Without one, it lends its shard to the others' passes."""
        if request is None:
            self._scorer.logprobs([])
            return
        group = read_group(request.source)
        write_scored(request.target, group, REFERENCE_LOGPROBS, self._scorer.logprobs(trained_episodes(group)))


_score = remote(ReferenceActor.score)


class ReferenceGroup(LearnerGroup):
    """All the reference's ranks."""

    async def score(self, requests: Sequence[ScoringRequest]) -> None:
        """Scores up to one group on each rank."""
        assert len(requests) <= len(self.ranks)
        await asyncio.gather(*(_score(rank, request) for rank, request in zip_longest(self.ranks, requests)))

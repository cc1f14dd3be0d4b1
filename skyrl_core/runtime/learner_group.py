"""The driver's end of the learner: a client for each rank, and the group that calls them together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Concatenate, NoReturn

from skyrl_core.runtime.clients import ActorClient, remote
from skyrl_core.runtime.learner_actor import RankActor, StartReport
from skyrl_core.scheduling.batch import LearningRates, RankPlan

logger = logging.getLogger(__name__)
_PING_INTERVAL_SEC = 5


class RankClient(ActorClient):
    """The driver's end of one rank. `LearnerGroup` has the calls that are the same for all ranks."""

    open_rendezvous = remote(RankActor.open_rendezvous)
    visible_gpu = remote(RankActor.visible_gpu)
    start = remote(RankActor.start)
    train = remote(RankActor.train)
    mean_logprob = remote(RankActor.mean_logprob)


def _on_every_rank[**P, R](
    method: Callable[Concatenate[RankActor, P], R],
) -> Callable[Concatenate["LearnerGroup", P], Coroutine[Any, Any, R]]:
    """Makes a method of the group that gives every rank the same call, and returns rank 0's answer."""
    call_rank = remote(method)

    async def call(group: "LearnerGroup", /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return await _first_answer([call_rank(rank, *arguments, **keywords) for rank in group.ranks])

    return call


async def _first_answer[R](calls: Sequence[Awaitable[R]]) -> R:
    answers = await asyncio.gather(*calls)
    return answers[0]


class LearnerGroup:
    """All the learner's ranks. A call waits for each of them, and returns rank 0's answer."""

    def __init__(self) -> None:
        self.ranks: list[RankClient] = []

    ping = _on_every_rank(RankActor.ping)
    logprobs = _on_every_rank(RankActor.logprobs)
    save = _on_every_rank(RankActor.save)
    load = _on_every_rank(RankActor.load)
    export = _on_every_rank(RankActor.export)
    begin_export = _on_every_rank(RankActor.begin_export)
    check_export = _on_every_rank(RankActor.check_export)
    connect = _on_every_rank(RankActor.connect)
    send_weights = _on_every_rank(RankActor.send_weights)
    digests = _on_every_rank(RankActor.digests)
    make_room = _on_every_rank(RankActor.make_room)
    unpark = _on_every_rank(RankActor.unpark)
    write_adapter = _on_every_rank(RankActor.write_adapter)

    async def start(self) -> None:
        """Has the ranks, if there are any, meet and load their models."""
        if self.ranks:
            host, port = await self.ranks[0].open_rendezvous()
            if report := await _first_answer([rank.start(host, port) for rank in self.ranks]):
                self._announce(report)

    def _announce(self, report: StartReport) -> None:
        for notice in report.notices:
            logger.warning("%s: %s", self.ranks[0].name, notice)
        if report.fast_paths:
            logger.info("Fast paths of %s: %s", self.ranks[0].name, report.fast_paths)

    async def visible_gpus(self) -> list[str]:
        """Returns each rank's GPU."""
        return await asyncio.gather(*(rank.visible_gpu() for rank in self.ranks))

    async def train(
        self, plans: Sequence[list[RankPlan]], rates: LearningRates, stop_file: Path
    ) -> dict[str, float] | None:
        """Takes a step on each rank's mini-batches. It returns None if `stop_file` has made the ranks abandon it."""
        pairs = zip(self.ranks, plans, strict=True)
        return await _first_answer([rank.train(plan, rates, stop_file) for rank, plan in pairs])

    async def mean_logprob(self, plans: Sequence[RankPlan]) -> float:
        """Returns the weighted mean logprob of every rank's micro-batches."""
        return await _first_answer([rank.mean_logprob(plan) for rank, plan in zip(self.ranks, plans, strict=True)])

    async def watch(self) -> NoReturn:
        """Raises when a rank has died. It has no deadline, since a rank answers only between its other calls."""
        while True:
            await self.ping()
            await asyncio.sleep(_PING_INTERVAL_SEC)

    async def watch_export(self) -> NoReturn:
        """Raises when a rank has died, or cannot write its files of an export."""
        while True:
            await self.check_export()
            await asyncio.sleep(_PING_INTERVAL_SEC)

"""The real ledger, on a simulated clock."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from statistics import fmean

from skyrl_core.errors import UserError
from skyrl_core.planning.workload import EpisodeCost, Workload, slowdown
from skyrl_core.scheduling.ledger import Ledger
from skyrl_core.trajectory import Ticket


@dataclass(frozen=True)
class Setup:
    ranks: float
    engines: float
    slots: int
    parallel_groups: int
    batch_size: int
    group_size: int
    max_staleness: int
    steps: int
    requests_per_engine: float
    """The most that run at once."""
    half_speed_requests: float
    time_limit_sec: float

    def shrunk(self, most_groups: int) -> "Setup":
        """A smaller cluster with the same proportions."""
        share = min(most_groups / self.batch_size, 1)
        counts = {
            name: max(round(getattr(self, name) * share), 1) for name in ("slots", "parallel_groups", "batch_size")
        }
        return replace(self, ranks=self.ranks * share, engines=self.engines * share, **counts)


@dataclass(frozen=True)
class Prediction:
    first_step_sec: float
    steps_per_hour: float
    """After the first step."""
    staleness_mean: float
    staleness_max: int
    learner_idle: float
    slots_idle: float
    requests_per_engine: float
    timed_out: float


@dataclass(eq=False)
class _Group:
    ticket: Ticket
    fails: bool
    unfinished: int
    version: int | None = None


@dataclass(eq=False)
class _Episode:
    group: _Group
    cost: EpisodeCost
    generating: bool = False
    has_ended: bool = False


class _Simulation:
    """An episode acts, generates, acts again and is verified. The engines are one pool, shared equally."""

    def __init__(self, setup: Setup, workload: Workload) -> None:
        self._setup, self._workload, self._rng = setup, workload, random.Random(0)
        self._ledger = Ledger(
            tasks=setup.batch_size,
            epochs=10**9,
            batch_size=setup.batch_size,
            max_steps=setup.steps + setup.max_staleness,  # so that the run's end does not slow admission
            max_staleness=setup.max_staleness,
            max_running=setup.parallel_groups,
            seed=0,
        )
        self._now = self._served = 0.0  # the second is in seconds of an idle engine, for each request
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._requests: list[tuple[float, int, _Episode]] = []
        self._order = count()
        self._queue: deque[_Episode] = deque()
        self._finished: dict[Ticket, tuple[int, int]] = {}  # oldest version, and tokens
        self._tokens: dict[Ticket, int] = {}
        self._busy_slots = self._generating = self._ended = self._timed_out = 0
        self._learner_busy = self._syncing = False
        self._slot_sec = self._request_sec = self._learner_sec = 0.0
        self._staleness: list[int] = []
        self._step_ends: list[float] = []

    def run(self) -> Prediction:
        setup, ends = self._setup, self._step_ends
        self._admit()
        while len(ends) < setup.steps:
            self._advance()
        return Prediction(
            self._workload.startup_sec + ends[0],
            3600 * (len(ends) - 1) / (ends[-1] - ends[0]),
            fmean(self._staleness),
            max(self._staleness),
            1 - self._learner_sec / self._now,
            1 - self._slot_sec / self._now / setup.slots,
            self._request_sec / self._now / setup.engines,
            self._timed_out / self._ended,
        )

    def _advance(self) -> None:
        setup, requests = self._setup, self._generating / self._setup.engines
        running = min(requests, setup.requests_per_engine)
        speed = running / requests / slowdown(running, setup.half_speed_requests) if requests else 0
        speed *= not self._syncing
        answered = self._now + max(self._requests[0][0] - self._served, 0) / speed if speed else math.inf
        then = min(answered, self._timers[0][0] if self._timers else math.inf)
        elapsed, self._now = then - self._now, then
        self._served += elapsed * speed
        self._slot_sec += elapsed * self._busy_slots
        self._request_sec += elapsed * self._generating
        self._learner_sec += elapsed * self._learner_busy
        if then < answered:
            heapq.heappop(self._timers)[2]()
        elif (episode := heapq.heappop(self._requests)[2]).generating:
            self._stop_generating(episode)
            self._after(episode.cost.acting_sec / 2, self._end_agent, episode, False)

    def _after(self, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        call: Callable[[], None] = partial(action, *arguments)
        heapq.heappush(self._timers, (self._now + seconds, next(self._order), call))

    def _admit(self) -> None:
        size = self._setup.group_size
        while ticket := self._ledger.admit():
            drawn = self._rng.choice(self._workload.groups)
            costs = drawn.episodes if len(drawn.episodes) == size else self._rng.choices(drawn.episodes, k=size)
            self._tokens[ticket], group = sum(cost.tokens for cost in costs), _Group(ticket, drawn.fails, size)
            self._queue.extend(_Episode(group, cost) for cost in costs)
        while self._queue and self._busy_slots < self._setup.slots:
            episode = self._queue.popleft()
            self._busy_slots += 1
            if episode.group.version is None:
                episode.group.version = self._ledger.version
            self._after(episode.cost.acting_sec / 2, self._generate, episode)
            if math.isfinite(self._setup.time_limit_sec):
                self._after(self._setup.time_limit_sec, self._end_agent, episode, True)

    def _generate(self, episode: _Episode) -> None:
        if not episode.has_ended:
            episode.generating = True
            self._generating += 1
            heapq.heappush(self._requests, (self._served + episode.cost.generating_sec, next(self._order), episode))

    def _stop_generating(self, episode: _Episode) -> None:
        self._generating -= episode.generating
        episode.generating = False

    def _end_agent(self, episode: _Episode, late: bool) -> None:
        if not episode.has_ended:
            episode.has_ended = True
            self._stop_generating(episode)
            self._ended, self._timed_out = self._ended + 1, self._timed_out + late
            self._after(episode.cost.other_sec, self._free_slot, episode.group)

    def _free_slot(self, group: _Group) -> None:
        self._busy_slots -= 1
        group.unfinished -= 1
        if not group.unfinished:
            tokens = self._tokens.pop(group.ticket)
            if group.fails:
                self._ledger.drop(group.ticket)
            else:
                self._ledger.finish(group.ticket)
                self._finished[group.ticket] = group.version or 0, tokens
            self._train()
        self._admit()

    def _train(self) -> None:
        if not self._learner_busy and (batch := self._ledger.take_batch()):
            versions, tokens = zip(*map(self._finished.pop, batch), strict=True)
            self._staleness += [self._ledger.version - version for version in versions]
            self._learner_busy = True
            self._after(sum(tokens) / self._workload.learner_tokens_per_sec / self._setup.ranks, self._sync)

    def _sync(self) -> None:
        self._syncing = True
        self._after(self._workload.sync_sec, self._serve)

    def _serve(self) -> None:
        self._syncing = self._learner_busy = False
        self._ledger.version += 1
        self._step_ends.append(self._now)
        self._admit()
        self._train()


def simulate(setup: Setup, workload: Workload) -> Prediction:
    if all(group.fails for group in workload.groups):
        raise UserError("Every group of plan.from_run failed, so no step would ever be made")
    return _Simulation(setup, workload).run()

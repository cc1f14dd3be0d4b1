"""Where an episode's time goes."""

import time
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

Phase = Literal["queued", "starting", "generating", "acting", "verifying", "retrying"]


class EpisodeClock:
    def __init__(self) -> None:
        self.phase: Phase | None = "queued"
        """None once it has ended."""
        self.retried: tuple[str, ...] = ()
        self._since = time.monotonic()
        self._before: dict[str, float] = {}

    def enter(self, phase: Phase | None) -> None:
        self._before, self._since, self.phase = self.seconds(), time.monotonic(), phase

    def set_generating(self, generating: bool) -> None:
        if generating or self.phase == "generating":  # a request that was cut may end after its agent has
            self.enter("generating" if generating else "acting")

    def seconds(self) -> dict[str, float]:
        if self.phase is None:
            return self._before
        return self._before | {self.phase: self._before.get(self.phase, 0) + time.monotonic() - self._since}


current_clock: ContextVar[EpisodeClock] = ContextVar("current_clock")


def enter_phase(phase: Phase) -> None:
    """For an environment. The worker sees every phase by itself, except that it takes verifying for acting."""
    if clock := current_clock.get(None):
        clock.enter(phase)


@dataclass
class Activity:
    """Of the groups that are running."""

    episodes: Counter[str]
    """By their phase now, or `ended`."""
    seconds: Counter[str]
    retried: Counter[str]

    @classmethod
    def of(cls, clocks: Iterable[EpisodeClock]) -> "Activity":
        found = cls(Counter(), Counter(), Counter())
        for clock in clocks:
            found.episodes[clock.phase or "ended"] += 1
            found.seconds.update(clock.seconds())
            found.retried.update(clock.retried)
        return found

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(self.episodes + other.episodes, self.seconds + other.seconds, self.retried + other.retried)

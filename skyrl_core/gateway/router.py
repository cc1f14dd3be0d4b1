"""Chooses an engine for each episode. It stays there, so that later turns find their prefix in the cache."""

import time
from collections import Counter
from collections.abc import Callable, Container

# Load is heard of only in replies. Unless it expired, an engine that was busy once would never be asked again.
_REPORT_LIFETIME_SEC = 10.0


class Router:
    def __init__(self, engines: int, first: int, slack: int, clock: Callable[[], float] = time.monotonic) -> None:
        """Ties go to `first` and onwards. A group stays together until its engine is `slack` above the least busy."""
        self._engines = [(first + offset) % engines for offset in range(engines)]
        self._slack, self._clock = slack, clock
        self._episodes = [0] * engines
        self._reports = [(0, 0.0)] * engines  # other gateways' requests, and when that count expires
        self._home: dict[str, int] = {}
        self._members: Counter[str] = Counter()

    def assign(self, group: str, absent: Container[int] = ()) -> int:
        now = self._clock()
        load = [
            own + others * (now < expiry) for own, (others, expiry) in zip(self._episodes, self._reports, strict=True)
        ]
        idlest = min((engine for engine in self._engines if engine not in absent), key=load.__getitem__)
        home = self._home.get(group, idlest)
        stays = home not in absent and load[home] - load[idlest] < self._slack
        engine = self._home[group] = home if stays else idlest
        self._episodes[engine] += 1
        self._members[group] += 1
        return engine

    def release(self, group: str, engine: int) -> None:
        self._episodes[engine] -= 1
        self._members[group] -= 1
        if not self._members[group]:
            del self._members[group], self._home[group]

    def report(self, engine: int, requests_of_others: int) -> None:
        self._reports[engine] = (max(requests_of_others, 0), self._clock() + _REPORT_LIFETIME_SEC)

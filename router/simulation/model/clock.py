"""Time, as the engine model sees it."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], object], /) -> object: ...


class VirtualClock:
    """Jumps from one event to the next. Events at the same time run in the order they were set."""

    def __init__(self) -> None:
        self._now = 0.0
        self._order = itertools.count()
        self._events: list[tuple[float, int, Callable[[], object]]] = []

    def now(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._events, (max(when, self._now), next(self._order), callback))

    def run(self, until: float = math.inf) -> None:
        """Runs every event up to `until`, or until none is left."""
        events = self._events
        while events and events[0][0] <= until:
            self._now, _, callback = heapq.heappop(events)
            callback()
        if until < math.inf:
            self._now = max(self._now, until)

"""The engine model's clock on an asyncio loop."""

import asyncio
import time
from collections.abc import Callable

MAX_CATCH_UP_S = 0.02


class LoopClock:
    """Runs `speed` times as fast as real time.

    A timer that is a little late sees the time it was set for, so that lateness doesn't add up over many steps.
    """

    def __init__(self, speed: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._speed = speed
        self._firing_at: float | None = None
        self._closed = False

    def now(self) -> float:
        return time.monotonic() * self._speed if self._firing_at is None else self._firing_at

    def call_at(self, when: float, callback: Callable[[], object]) -> None:
        self._loop.call_later(max(0.0, when / self._speed - time.monotonic()), self._fire, when, callback)

    def close(self) -> None:
        self._closed = True

    def _fire(self, when: float, callback: Callable[[], object]) -> None:
        if self._closed:
            return
        self._firing_at = max(when, (time.monotonic() - MAX_CATCH_UP_S) * self._speed)
        try:
            callback()
        finally:
            self._firing_at = None

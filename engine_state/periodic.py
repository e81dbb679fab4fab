"""What the publisher and the reader share: a thread that outlives any failure, and a log that doesn't flood."""

import logging
import math
import threading
import time

from engine_state.stores import StoreError

WARNING_GAP_S = 60.0
RETRY_S = 0.25
LONGEST_PAUSE_S = 1.0
STOP_WAIT_S = 3.0

log = logging.getLogger("engine_state")


class RareWarning:
    """Logs at most once a minute."""

    def __init__(self) -> None:
        self._warned_at = -math.inf

    def __call__(self, message: str, *arguments: object) -> bool:
        now = time.monotonic()
        if now - self._warned_at < WARNING_GAP_S:
            return False
        self._warned_at = now
        log.warning(message, *arguments)
        return True


class Periodic:
    """Calls `_tick` on a daemon thread. `error` is why the last tick failed, or None."""

    def __init__(self, name: str, period_s: float) -> None:
        self.error: str | None = None
        self._name = name
        self._period_s = period_s
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._warn = RareWarning()
        self._warned = False

    def start(self) -> None:
        if self._thread is None:
            self._stopping = threading.Event()
            self._thread = threading.Thread(target=self._run, args=(self._stopping,), name=self._name, daemon=True)
            self._thread.start()

    def stop(self, wait_s: float = STOP_WAIT_S) -> None:
        """Blocks until the tick in progress has ended, or for `wait_s`. The store stays open."""
        thread, self._thread = self._thread, None
        self._stopping.set()
        if thread is not None and thread is not threading.current_thread():
            thread.join(wait_s)

    def _tick(self) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        pass

    def _run(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            started, cpu_started = time.monotonic(), time.thread_time()
            self._guarded_tick()
            rest_s = (RETRY_S if self.error else self._period_s) - (time.monotonic() - started)
            cpu_s = min(time.thread_time() - cpu_started, LONGEST_PAUSE_S)  # a tick may be a watch that ran for days
            stopping.wait(max(rest_s, cpu_s))  # so it takes at most half a core
        self._finish()

    def _guarded_tick(self) -> None:
        try:
            self._tick()
        except Exception as error:  # noqa: BLE001 - runs the caller's code, and a dead thread would end the feed
            self.error = str(error) if isinstance(error, StoreError) else repr(error)
            self._warned |= self._warn("%s: %s; retrying", self._name, self.error)
        else:
            if self._warned:
                log.info("%s: working again", self._name)
            self.error, self._warned = None, False

"""The prefill side of a hand-off: blocks pinned until they are read, released or expired.

A read needs nothing of this engine, but renewals, releases and expiry take effect only between its steps. A read of
spent or expired blocks always brings wrong KV; on a real engine it does once they have been reused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from router.simulation.model.cache import KvCache
from router.simulation.model.clock import Clock
from router.simulation.model.counters import Counters
from router.simulation.model.request import KvSource, ReadResult, Request

BetweenSteps = Callable[[Callable[[], None]], None]


@dataclass(slots=True)
class Lease:
    request: Request
    expires_at: float
    spent: bool = False


class Leases:
    def __init__(self, clock: Clock, lease_s: float, cache: KvCache, counters: Counters, later: BetweenSteps) -> None:
        self._clock = clock
        self._lease_s = lease_s
        self._cache = cache
        self._counters = counters
        self._between_steps = later
        self._leases: dict[str, Lease] = {}
        self.pinned_blocks = 0

    def pin(self, request: Request) -> None:
        self._free(request.id)
        self._leases[request.id] = lease = Lease(request, self._clock.now() + self._lease_s)
        self.pinned_blocks += request.blocks
        self._watch(request.id, lease.expires_at)

    def source(self, request_id: str) -> KvSource:
        """What a decode engine on the same clock needs to take over this finished prefill."""
        return _DirectSource(self, request_id)

    def read(self, request_id: str, content: int) -> ReadResult:
        lease = self._leases.get(request_id)
        if lease is None or lease.spent:
            self._counters.late_reads += 1
            return ReadResult.WRONG
        self.release(request_id)
        return ReadResult.RIGHT if lease.request.content == content and not lease.request.corrupt else ReadResult.WRONG

    def renew(self, request_id: str) -> None:
        self._between_steps(partial(self._extend, request_id))

    def release(self, request_id: str) -> None:
        if lease := self._leases.get(request_id):
            lease.spent = True
            self._between_steps(partial(self._free, request_id))

    def _extend(self, request_id: str) -> None:
        if lease := self._leases.get(request_id):
            lease.expires_at = max(lease.expires_at, self._clock.now() + self._lease_s * 2 / 3)

    def _watch(self, request_id: str, expires_at: float) -> None:
        def due() -> None:
            if request_id in self._leases:
                self._between_steps(partial(self._expire, request_id, expires_at))

        self._clock.call_at(expires_at, due)

    def _expire(self, request_id: str, expired_at: float) -> None:
        lease = self._leases.get(request_id)
        if lease is None or lease.spent:
            return
        if lease.expires_at > expired_at:
            self._watch(request_id, lease.expires_at)
        else:
            self._counters.expired_leases += 1
            self._free(request_id)

    def _free(self, request_id: str) -> None:
        if lease := self._leases.pop(request_id, None):
            self.pinned_blocks -= lease.request.blocks
            self._cache.free(lease.request)


@dataclass(slots=True)
class _DirectSource:
    leases: Leases
    request_id: str

    def read(self, content: int, done: Callable[[ReadResult], None]) -> None:
        done(self.leases.read(self.request_id, content))

    def renew(self) -> None:
        self.leases.renew(self.request_id)

    def release(self) -> None:
        self.leases.release(self.request_id)

"""The one place where a request waits: a bounded queue before its prefill, most urgent first, then shortest."""

import asyncio
import bisect
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from router.errors import RequestError
from router.fleet.engine import Engine
from router.handoff.request import Request
from router.placement.demand import Usage
from router.placement.placer import NoEngineError, Placement, Placer

# How many of one kind are planned in vain before the rest of it are left waiting.
_LOOK_AHEAD = 8
_LOOK_AHEAD_ON_TICK = 64


@dataclass(frozen=True, slots=True)
class QueueLimits:
    max_active: int | None = None
    size: int = 1024
    timeout_s: float = 60.0


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    arrived_at: float
    avoid: Collection[Engine] = ()
    fallback: bool = False


@dataclass(slots=True, eq=False)
class _Waiter:
    ticket: Ticket
    kind: int  # equal for those that want the same engines
    due_at: float
    deadline: float
    turn: "asyncio.Future[Placement]"


class Admission:
    def __init__(self, placer: Placer, limits: QueueLimits) -> None:
        self.limits = limits
        self.active = 0
        self._placer = placer
        self._waiters: list[_Waiter] = []
        self._wake_is_set = False
        placer.peers.on_news = self._wake_soon

    @property
    def queued(self) -> int:
        return len(self._waiters)

    async def admit(self, ticket: Ticket) -> Placement:
        """Returns a booked placement, which must be given to `leave`. Raises RequestError."""
        now = time.monotonic()
        if not self._waiters and (placement := self._place(ticket, now, may_hold=self.limits.size > 0)) is not None:
            return placement
        demand, turn = ticket.request.demand, asyncio.get_running_loop().create_future()
        kind = hash((demand.model, demand.splittable, ticket.request.home, ticket.fallback))
        due_at = self._placer.due_at(demand, ticket.arrived_at)
        waiter = _Waiter(ticket, kind, due_at, now + self.limits.timeout_s, turn)
        bisect.insort(self._waiters, waiter, key=lambda w: (w.ticket.request.priority, w.due_at))
        self._pass(now, _LOOK_AHEAD, waiter)
        if len(self._waiters) > self.limits.size:
            message = f"no engine has room, and the queue of {self.limits.size} is full"
            self._waiters.pop().turn.set_exception(RequestError(429, "queue_full", message))
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if waiter.turn.cancelled():
                self._waiters = [each for each in self._waiters if each is not waiter]
            elif waiter.turn.exception() is None:
                self.leave(waiter.turn.result(), None)
            raise

    def leave(self, placement: Placement, usage: Usage | None) -> None:
        now = time.monotonic()
        self._placer.finish(placement, now, usage)
        self.active -= 1
        self.wake(now)

    def wake(self, now: float) -> None:
        if self._waiters:
            self._pass(now, _LOOK_AHEAD)

    def tick(self, now: float) -> None:
        self._pass(now, _LOOK_AHEAD_ON_TICK)

    def _pass(self, now: float, look_ahead: int, newcomer: _Waiter | None = None) -> None:
        """Places those who now fit. Nobody overtakes an overdue request that waits for room in the same engines."""
        put_off: defaultdict[int, int] = defaultdict(int)
        blocked: set[int] = set()
        left = len(self._waiters)
        for waiter in self._waiters:
            kind, in_time = waiter.kind, now < waiter.deadline
            if in_time and (kind in blocked or (put_off[kind] >= look_ahead and waiter is not newcomer)):
                continue
            if waiter.turn.done():
                left -= 1
                continue
            may_hold = in_time and left <= self.limits.size
            try:
                if kind not in blocked and (placement := self._place(waiter.ticket, now, may_hold)) is not None:
                    waiter.turn.set_result(placement)
                elif not in_time:
                    raise RequestError(503, "queue_timeout", f"no engine had room in {self.limits.timeout_s:g} s")
                elif waiter.ticket.request.demand.bars_others(now):
                    blocked.add(kind)
            except Exception as error:  # noqa: BLE001 - a user's policy may raise anything; it is the waiter's to see
                waiter.turn.set_exception(error)
            put_off[kind] += not waiter.turn.done()
            left -= waiter.turn.done()
        if left < len(self._waiters) or left > self.limits.size:
            self._waiters = [waiter for waiter in self._waiters if not waiter.turn.done()]

    def _wake_soon(self) -> None:
        """Once, after the whole batch of another router's notes."""

        def wake() -> None:
            self._wake_is_set = False
            self.wake(time.monotonic())

        if self._waiters and not self._wake_is_set:
            self._wake_is_set = True
            asyncio.get_running_loop().call_soon(wake)

    def _place(self, ticket: Ticket, now: float, may_hold: bool) -> Placement | None:
        if self.limits.max_active is not None and self.active >= self.limits.max_active:
            return None
        request = ticket.request
        try:
            placement = self._placer.place(
                request.demand, now, avoid=ticket.avoid, fallback=ticket.fallback, only=request.home, may_hold=may_hold
            )
        except NoEngineError as error:
            raise RequestError(503, "no_engine", str(error)) from None
        self.active += placement is not None
        return placement

"""A failed leg: what it says of its engine, and whether the request gets another attempt."""

from dataclasses import dataclass, field

from router.errors import RequestError
from router.fleet.engine import Engine
from router.handoff.history import Cause, Phase
from router.transport.reply import Reply

_COSTLY: frozenset[Cause] = frozenset({"busy", "error", "timeout"})  # retrying these adds load to a fleet in trouble
_FREE: frozenset[Cause] = frozenset({"refused", "stale", "no_handoff"})
_MAX_FREE_ATTEMPTS = 8


class LegError(Exception):
    def __init__(self, engine: Engine, phase: Phase, cause: Cause, detail: str, reply: Reply | None = None) -> None:
        super().__init__(detail)
        self.engine = engine
        self.phase: Phase = phase
        self.cause: Cause = cause
        self.reply = reply  # the engine's own account, which the client gets if no other attempt is made

    def for_client(self) -> RequestError:
        """It names no engine: addresses are the operator's business, and are in the decision log."""
        if self.cause == "timeout":
            return RequestError(504, f"{self.phase}_timeout", f"{self.phase} time-out: {self}")
        detail = "it can't be reached" if self.cause == "refused" else str(self)
        return RequestError(502, f"engine_{self.cause}", f"the engine failed in the {self.phase} phase: {detail}")

    def judge_engine(self, now: float) -> None:
        if self.phase == "connect" and self.cause in ("refused", "timeout"):
            self.engine.health.refused(str(self))
        elif self.cause in ("reset", "error", "timeout", "cut"):
            self.engine.health.request_failed(now)


class RetryBudget:
    """Retries of busy, failing or slow engines: a fifth of all requests, plus five a second."""

    _SHARE, _PER_SECOND, _BURST = 0.2, 5.0, 32.0

    def __init__(self) -> None:
        self._balance = self._BURST
        self._spent_at = float("-inf")

    def earn(self) -> None:
        self._balance += self._SHARE

    def spend(self, now: float) -> bool:
        self._balance = min(self._balance + (now - self._spent_at) * self._PER_SECOND, self._BURST)
        self._spent_at = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


@dataclass(slots=True)
class Retries:
    """One request's failures so far, and what its next attempt should do differently."""

    left: int
    avoid: set[Engine] = field(default_factory=set)
    fallback: bool = False
    _free: int = 0
    _failed_handoffs: int = 0

    def allow(self, failure: LegError, budget: RetryBudget, now: float, *, handed_over: bool) -> bool:
        if failure.cause == "refusal":
            return False
        if failure.cause == "no_handoff":
            self.fallback = True
        elif failure.cause != "stale":
            self.avoid.add(failure.engine)
        if failure.cause == "lease" or (handed_over and failure.cause == "error"):
            self._failed_handoffs += 1
            self.fallback |= self._failed_handoffs > 1 or self.left == 1
        if failure.cause in _FREE:
            self._free += 1
            return self._free <= _MAX_FREE_ATTEMPTS
        self.left -= 1
        return self.left >= 0 and (failure.cause not in _COSTLY or budget.spend(now))

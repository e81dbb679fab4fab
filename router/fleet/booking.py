"""One leg of one attempt, as the ledger counts it."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Leg = Literal["prefill", "decode", "local"]

_MARK = "pdr"
_ID_LENGTH = 21


@dataclass(slots=True, eq=False)
class Booking:
    id: str
    leg: Leg
    prompt_tokens: int
    uncached_tokens: int  # to be computed on this engine: 0 for a decode leg
    prefill_s: float
    booked_at: float
    streamed: bool = True  # if not, the router never sees the first token

    sent_at: float | None = None
    first_token_at: float | None = None  # seen, or assumed for a leg that isn't streamed
    ended_at: float | None = None
    generated: int = 0  # stream events so far
    acknowledged_at: float | None = None  # from then on, the engine's records count it
    lost: bool = False  # the engine restarted under it
    of_peer: bool = False  # another router's, so `sent_at` is only when this one heard of it

    @property
    def held_tokens(self) -> int:
        return self.prompt_tokens + self.generated


class BookingIds:
    """Request ids that name this router and the engine, so a record that lists one tells whose record it is."""

    def __init__(self) -> None:
        self._prefix = _MARK + secrets.token_hex(3)
        self._count = 0

    def new(self, engine_serial: int) -> str:
        self._count = (self._count + 1) & 0xFFFFFFFF
        return self._prefix + (engine_serial << 32 | self._count).to_bytes(6, "big").hex()

    def any_in(self, engine_request_ids: Iterable[str]) -> bool:
        return self._prefix in " ".join(engine_request_ids)

    def engine_serial(self, engine_request_id: str) -> int | None:
        """The engine that this router sent the request to, or None if the request isn't this router's."""
        start = engine_request_id.find(self._prefix) + len(self._prefix)
        try:
            return int(engine_request_id[start : start + 4], 16) if start >= len(self._prefix) else None
        except ValueError:
            return None


def booking_id(engine_request_id: str) -> str:
    """The router's id inside an engine's own; of no meaning if a router didn't send the request."""
    start = engine_request_id.find(_MARK)
    return engine_request_id[start : start + _ID_LENGTH]

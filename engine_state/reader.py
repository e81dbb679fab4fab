"""Polls a store off the request path, and hands over the records that it has seen change."""

from collections.abc import Callable

from engine_state.periodic import Periodic, RareWarning
from engine_state.record import MAX_RECORD_BYTES, EngineState, RecordError, decode
from engine_state.stores import Store

BIG_FLEET_PERIOD_S = 0.08  # with the publisher's 50 ms, a change still arrives within 150 ms
PERIOD_PER_RECORD_S = 0.0004

_Stamp = tuple[int | None, float]


class Reader(Periodic):
    """Calls `deliver` on the reader's thread with (name, record) for each record whose `seq` or `ts` has changed.

    A first sighting proves nothing about a record's age, so it is never delivered; nor is the first one after the
    store failed. `parse` raises ValueError for junk.
    """

    def __init__(
        self,
        store: Store,
        deliver: Callable[[list[tuple[str, EngineState]]], None],
        *,
        parse: Callable[[bytes], EngineState] = decode,
        period_s: float = 0.025,
    ) -> None:
        super().__init__("engine state reader", period_s)
        self.junk_records = 0
        self.names: frozenset[str] = frozenset()
        self._store = store
        self._deliver = deliver
        self._parse = parse
        self._shortest_period_s = period_s
        self._sightings: dict[str, tuple[bytes, _Stamp | None]] = {}
        self._warn_of_junk = RareWarning()

    def _tick(self) -> None:
        before, self._sightings = self._sightings, {}
        records = self._store.read_all()
        changed = []
        for name, data in records.items():
            old_data, stamp = before.get(name, (None, None))
            if data != old_data and (state := self._parsed(name, data)):
                old_stamp, stamp = stamp, (state.seq, state.ts)
                if old_stamp is not None and old_stamp != stamp:
                    changed.append((name, state))
            self._sightings[name] = data, stamp
        self.names = frozenset(records)
        self._period_s = max(self._shortest_period_s, min(BIG_FLEET_PERIOD_S, PERIOD_PER_RECORD_S * len(records)))
        if changed:
            self._deliver(changed)

    def _parsed(self, name: str, data: bytes) -> EngineState | None:
        try:
            if len(data) > MAX_RECORD_BYTES:
                raise RecordError(f"larger than {MAX_RECORD_BYTES} bytes")
            return self._parse(data)
        except (ValueError, RecursionError) as error:
            self.junk_records += 1
            self._warn_of_junk("ignoring record %.100r in %s: %.200s", name, self._store.description, error)
            return None

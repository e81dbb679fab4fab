"""Brings records from the store's reader thread to the fleet, on the event loop."""

import asyncio
import time
from collections import deque

import msgspec

from engine_state.reader import Reader
from engine_state.record import EngineState, checked, decode
from engine_state.stores import open_store
from engine_state.stores.files import FileStore
from router.errors import MALFORMED
from router.fleet.fleet import Fleet

_MAX_BATCHES = 8
_LIST_EVERY_S = 0.2  # listing a folder costs as much as reading its records

_decode_well_typed = msgspec.json.Decoder(EngineState).decode


def parse_record(data: bytes) -> EngineState:
    """As `engine_state.record.decode`, but many times faster on a record whose types are right."""
    try:
        return checked(_decode_well_typed(data))
    except MALFORMED:
        return decode(data)


class Feed:
    def __init__(self, uri: str, fleet: Fleet) -> None:
        """Raises StoreUriError."""
        self.store = open_store(uri)
        if isinstance(self.store, FileStore):
            self.store.list_every_s = _LIST_EVERY_S
        self.reader = Reader(self.store, self._deliver, parse=parse_record)
        self._fleet = fleet
        self._batches: deque[tuple[list[tuple[str, EngineState]], float]] = deque(maxlen=_MAX_BATCHES)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.reader.start()
        try:
            await self._loop.create_future()
        finally:
            await asyncio.to_thread(self.reader.stop)
            self.store.close()

    def _deliver(self, records: list[tuple[str, EngineState]]) -> None:
        self._batches.append((records, time.monotonic()))
        self._loop.call_soon_threadsafe(self._receive)

    def _receive(self) -> None:
        while self._batches:
            self._fleet.receive(*self._batches.popleft())

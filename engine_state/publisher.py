"""Writes a scheduler's record at a steady rate, from a thread of its own: idle, busy or inside a step."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from engine_state.periodic import Periodic
from engine_state.record import EngineState, encode
from engine_state.stores import Store, StoreError


class Publisher(Periodic):
    """`sample` is called on the publisher's thread, and returns None to skip a write. `stop` removes the record."""

    def __init__(self, store: Store, sample: Callable[[], EngineState | None], *, period_s: float = 0.05) -> None:
        super().__init__("engine state publisher", period_s)
        self._store = store
        self._sample = sample
        self._seq = 0
        self._written: str | None = None

    def _tick(self) -> None:
        state = self._sample()
        if state is None:
            return
        if not state.engine_id:
            raise StoreError("a record needs an engine_id to be written under")
        self._seq += 1
        self._store.write(state.engine_id, encode(replace(state, ts=round(time.time(), 4), seq=self._seq)))
        self._written = state.engine_id

    def _finish(self) -> None:
        if self._written:
            with suppress(StoreError):
                self._store.remove(self._written)

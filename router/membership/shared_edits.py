"""Keeps the edits of `/workers` the same on every router, in one signed Redis key.

Each router merges what it reads, and writes back if it knows more. So the key heals after a race or a failover.
"""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable
from functools import lru_cache

import msgspec

from engine_state.periodic import Periodic, RareWarning
from router.errors import MALFORMED
from router.membership.edits import Edit, Place, merged
from router.membership.members import Members
from router.membership.shared_store import SharedStore

_PERIOD_S = 0.25
_KEPT_S = 3600  # after the last router has gone
_RENEW_S = 60.0
_MAX_BYTES = 8 << 20
_SIGNATURE_BYTES = 64


class SharedEdits(Periodic):
    """`secret` gives the text to sign with, or None while edits aren't to be shared."""

    def __init__(self, store: SharedStore, members: Members, secret: Callable[[], str | None]) -> None:
        super().__init__("sharing of /workers edits", _PERIOD_S)
        self.secret = secret
        self.has_read = False
        self._store = store
        self._members = members
        self._data = b""
        self._stored: dict[Place, Edit] = {}
        self._written_at = float("-inf")
        self._warn_of_junk = RareWarning()

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.start()
        try:
            await self._loop.create_future()
        finally:
            await asyncio.to_thread(self.stop)
            self._store.close()

    def _tick(self) -> None:
        if (secret := self.secret()) is None:
            self.has_read = True
            return
        key = _signing_key(secret, self._store.name("edits"))
        name = self._store.name("edits/" + _signature(key, b"name")[:16].decode())  # routers with other keys keep apart
        with self._store.guard():
            data = self._store.client.getrange(name, 0, _MAX_BYTES)
            if data != self._data or not self.has_read:
                self._data, self._stored = data, self._verified(key, data)
                if not self._stopping.is_set():
                    self._loop.call_soon_threadsafe(self._receive, list(self._stored.values()))
            known, now = merged(self._members.edits, self._stored.values()), time.monotonic()
            if known != self._stored:
                body = msgspec.json.encode(list(known.values()))
                self._store.client.set(name, _signature(key, body) + body, ex=_KEPT_S)
            elif known and now - self._written_at > _RENEW_S:
                self._store.client.expire(name, _KEPT_S)
                self._written_at = now

    def _finish(self) -> None:
        if self._members.edits and not self.error:
            self._guarded_tick()

    def _receive(self, edits: list[Edit]) -> None:
        self._members.merge(edits)
        self.has_read = True

    def _verified(self, key: bytes, data: bytes) -> dict[Place, Edit]:
        signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
        if hmac.compare_digest(signature, _signature(key, body)):
            try:
                return merged({}, msgspec.json.decode(body, type=list[Edit]))
            except MALFORMED:
                pass
        if data:
            self._warn_of_junk("ignoring /workers edits in Redis that no router of this fleet signed")
        return {}


@lru_cache(maxsize=8)
def _signing_key(secret: str, salt: str) -> bytes:
    """Slow to derive, so that a reader of Redis can't cheaply test guesses at the admin key."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), salt.encode(), 100_000)


def _signature(key: bytes, body: bytes) -> bytes:
    return hmac.digest(key, body, "sha256").hex().encode()

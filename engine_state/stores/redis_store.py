"""Records as expiring Redis keys, for fleets that span hosts."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from engine_state.record import MAX_RECORD_BYTES
from engine_state.stores.base import MAX_RECORDS, StoreError
from engine_state.stores.uri import RedisAddress

EXPIRY_MS = 5000
SCAN_BATCH = 2000
OVERSIZED_PAUSE_S = 10.0


def client_for(address: RedisAddress) -> Redis:
    link: dict[str, Any] = {
        "socket_timeout": address.timeout_s,
        "socket_connect_timeout": address.connect_timeout_s,
        "retry": Retry(NoBackoff(), 0),  # the client's own retries would multiply the time-outs
        "protocol": 2,
        **address.tls,
    }
    login: dict[str, Any] = {"db": address.db, "username": address.username, "password": address.password}
    if address.socket_path:
        return Redis(unix_socket_path=address.socket_path, **link, **login)
    if address.service:
        sentinel_link = link | {"password": address.sentinel_password}
        sentinels: Any = Sentinel(address.hosts, sentinel_kwargs=sentinel_link)
        master: Redis = sentinels.master_for(address.service, **link, **login)
        return master
    host, port = address.hosts[0]
    return Redis(host, port, **link, **login)


class RedisStore:
    """A read is one MGET of the keys known so far. SCAN finds new ones, at most one batch a read."""

    def __init__(self, address: RedisAddress) -> None:
        self.description = address.description
        self._secrets = [secret for secret in (address.password, address.sentinel_password) if secret]
        self._client: Any = client_for(address)
        self._prefix = address.prefix.encode()
        self._pattern = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", self._prefix) + b"*"
        self._names: dict[bytes, str] = {}
        self._oversized_until: dict[bytes, float] = {}
        self._cursor = 0
        self._scan_at = 0.0

    def write(self, name: str, data: bytes) -> None:
        with self._guard("write to"):
            self._client.set(self._prefix + name.encode(), data, px=EXPIRY_MS)

    def read_all(self) -> dict[str, bytes]:
        now = time.monotonic()
        with self._guard("read"):
            if now >= self._scan_at or not self._names:
                self._scan(now)
            keys = list(self._names)
            values = self._client.execute_command("MGET", *keys) if keys else []
        records = {}
        for key, data in zip(keys, values, strict=True):
            if data is None:
                del self._names[key]
            elif len(data) > MAX_RECORD_BYTES:
                records[self._names.pop(key)] = data[: MAX_RECORD_BYTES + 1]
                self._oversized_until[key] = now + OVERSIZED_PAUSE_S
            else:
                records[self._names[key]] = data
        return records

    def remove(self, name: str) -> None:
        with self._guard("remove from"):
            self._client.delete(self._prefix + name.encode())

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _scan(self, now: float) -> None:
        self._cursor, keys = self._client.scan(self._cursor, match=self._pattern, count=SCAN_BATCH)
        self._oversized_until = {key: until for key, until in self._oversized_until.items() if until > now}
        for key in keys:
            if key not in self._oversized_until and len(self._names) + len(self._oversized_until) < MAX_RECORDS:
                self._names[key] = key[len(self._prefix) :].decode(errors="replace")
        if not self._cursor:
            self._scan_at = now + min(1.0, 0.01 * len(self._names))

    @contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            reason = str(error).partition("\n")[0]
            for secret in self._secrets:
                reason = reason.replace(secret, "***")
            raise StoreError(f"can't {action} {self.description}: {reason[:200]}") from None

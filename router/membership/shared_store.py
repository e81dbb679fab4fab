"""The Redis that the routers of one fleet share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from redis import RedisError

from engine_state.stores import StoreError, redis_client
from engine_state.stores.uri import parse_redis_uri

FORMAT_VERSION = 1


class SharedStore:
    def __init__(self, uri: str) -> None:
        """Connects at its first command. Raises StoreUriError."""
        self.client: Any = redis_client(uri)
        self._address = parse_redis_uri(uri)

    def name(self, what: str) -> str:
        """A fleet's prefix ends in a colon and this holds none, so no fleet reads it as a record.

        It holds the database's number, since all databases share their channels.
        """
        return f"pd_router/v{FORMAT_VERSION}/{self._address.db}/{quote(self._address.prefix[:-1], safe='')}/{what}"

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Raises StoreError, without the client's message, which may quote a password."""
        try:
            yield
        except (RedisError, OSError) as error:
            raise StoreError(f"can't use {self._address.description}: {type(error).__name__}") from None

    def close(self) -> None:
        self.client.connection_pool.disconnect()

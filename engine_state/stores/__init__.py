"""The stores that carry records from engines to routers: a folder on one host, or Redis."""

from typing import TYPE_CHECKING

from engine_state.stores.base import Store, StoreError, StoreUriError
from engine_state.stores.files import FileStore
from engine_state.stores.uri import folder_of, parse_redis_uri

if TYPE_CHECKING:
    from redis import Redis

__all__ = ["Store", "StoreError", "StoreUriError", "is_redis", "key_prefix", "open_store", "redis_client"]


def open_store(uri: str) -> Store:
    """Check a URI and return its store, without touching the network or the disk."""
    if (folder := folder_of(uri)) is not None:
        return FileStore(folder)
    address = parse_redis_uri(uri)
    try:
        from engine_state.stores.redis_store import RedisStore
    except ImportError:
        raise StoreUriError("a Redis URI needs the redis package: pip install redis") from None
    return RedisStore(address)


def is_redis(uri: str) -> bool:
    return folder_of(uri) is None


def redis_client(uri: str) -> "Redis":
    """A blocking client with time-outs and no retries, which connects at its first command."""
    from engine_state.stores.redis_store import client_for

    return client_for(parse_redis_uri(uri))


def key_prefix(uri: str) -> str:
    """The fleet's prefix, ending in a colon. Every key that starts with it is read as a record."""
    return parse_redis_uri(uri).prefix

"""What every store offers."""

from collections.abc import Mapping
from typing import Protocol

MAX_RECORDS = 4096


class StoreUriError(ValueError):
    """The URI can't be used. The message is one line, and never holds a password."""


class StoreError(Exception):
    """The store failed this time. Trying again later is always safe."""


class Store(Protocol):
    """Named records. Every call blocks, for a bounded time; only one thread may call `read_all`."""

    @property
    def description(self) -> str:
        """The URI without its secrets."""

    def write(self, name: str, data: bytes) -> None:
        """Replace a record atomically."""

    def read_all(self) -> Mapping[str, bytes]:
        """Up to MAX_RECORDS records. An oversized one is cut to one byte over the limit."""

    def remove(self, name: str) -> None: ...

    def close(self) -> None: ...

"""What every source of KV events offers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from router.errors import MALFORMED
from router.sources.counts import Counts
from router.sources.events.blocks import Blocks
from router.transport.address import Address
from router.transport.links import Links

T = TypeVar("T")

MAX_GROUPS = 64
TIMEOUT_S = 5.0


class EventsError(Exception):
    """The events stopped, or can't be reached. What was known is dropped, and following starts again."""


@dataclass(slots=True)
class Session:
    """One unbroken spell of following an address."""

    address: Address
    links: Links
    counts: Counts
    targets: frozenset[int] = frozenset({0})  # the ranks that the router sends to
    ranks: dict[int, Blocks | None] = field(default_factory=dict)  # None while a rank is catching up

    async def get(self, path: str, kind: type[T]) -> T | None:
        """None if the engine has no such reply. Raises TransportError."""
        reply = await self.links.fetch(self.address, "GET", path, timeout_s=TIMEOUT_S)
        try:
            return msgspec.json.decode(reply.body, type=kind) if reply.status == 200 else None
        except MALFORMED:
            return None

    def forget(self, blocks: Blocks, cause: str) -> None:
        blocks.clear(whole=False)
        self.counts.forgotten[cause] += 1


EventSource = Callable[[Session], Awaitable[None]]
"""Fills the session's ranks until it raises EventsError or TransportError. Returns if the engine isn't its kind."""

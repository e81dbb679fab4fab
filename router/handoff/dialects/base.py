"""What a connector's dialect has to say, and nothing else: the attempt does the sending."""

from abc import ABC, abstractmethod
from typing import ClassVar

from router.fleet.engine import Engine
from router.handoff.request import Request
from router.transport.links import Links
from router.transport.reply import Reply


class Handoff(ABC):
    """One attempt's hand-off. It is never used for a second."""

    concurrent: ClassVar[bool] = False  # both legs are sent at once, and `accept` isn't called
    leased: ClassVar[bool] = False  # a read after the lease gives a wrong answer instead of an error

    def __init__(self, request: Request, source: Engine) -> None:
        self.request = request
        self.source = source
        self.source_identity: str | None = None  # from the reply, if it holds something that a restart changes

    @abstractmethod
    def prefill_body(self) -> bytes: ...

    def accept(self, prefill_reply: bytes) -> bool | Reply:
        """Reads the prefill engine's 200: True if KV awaits a decode engine, or a Reply if this is the answer."""
        return True

    @abstractmethod
    def decode_body(self) -> bytes: ...

    def decode_headers(self) -> bytes:
        return b""

    def release_body(self) -> bytes | None:
        """A /v1/completions body that makes a decode engine free the prefill engine's blocks, if there is one."""
        return None


class Dialect(ABC):
    def __init__(self, links: Links) -> None:
        self.links = links

    @abstractmethod
    async def begin(self, request: Request, source: Engine) -> Handoff:
        """Raises RequestError for a request that it can't serve, and TransportError if `source` can't be asked."""

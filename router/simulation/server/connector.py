"""What the server needs of a KV connector. This base class is an engine that has none."""

from dataclasses import dataclass
from typing import Any

from router.simulation.model import Engine, Request
from router.simulation.server.bodies import Body


@dataclass(frozen=True, slots=True)
class Site:
    """Where a connector runs. It is made anew at each start of the engine."""

    engine: Engine
    host: str
    side_port: int  # 0 for any; the port of the last start after a restart
    transfer_failure_s: float


class Connector:
    name: str | None = None

    def __init__(self, site: Site) -> None:
        self.site = site

    async def start(self) -> int:
        """Opens the side channel, if there is one, and returns its port."""
        return 0

    async def stop(self) -> None:
        pass

    def prepare(self, body: Body, request: Request) -> None:
        """Sets `keep_kv` on a prefill leg or `source` on a decode leg, before the engine sees it. May refuse."""

    def refused(self, body: Body) -> None:
        """The handler has turned down a body that passed the schema."""

    def reply_params(self, request: Request) -> dict[str, Any] | None:
        """The reply's `kv_transfer_params`, once the request has ended."""
        return None

    def cached_tokens(self, body: Body, request: Request) -> int:
        return request.cached_tokens or 0

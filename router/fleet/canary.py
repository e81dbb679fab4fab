"""The smallest request that makes an engine's scheduler take a few steps."""

import msgspec

from router.fleet.engine import Engine
from router.transport.links import Links
from router.transport.reply import TransportError


async def canary(
    links: Links, engine: Engine, *, timeout_s: float, model: str | None = None, priority: int = 0, headers: bytes = b""
) -> bool:
    """True if it was answered."""
    body: dict[str, object] = {"prompt": "x", "max_tokens": 3, "ignore_eos": True}
    if model := model or next(iter(engine.models), None):
        body["model"] = model
    if priority:
        body["priority"] = priority
    headers += engine.spec.rank_header
    try:
        reply = await links.fetch(
            engine.spec.address, "POST", "/v1/completions", headers, msgspec.json.encode(body), timeout_s=timeout_s
        )
    except TransportError:
        return False
    return reply.status == 200

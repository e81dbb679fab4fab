"""Which dialect each engine speaks, and what that means for a request before it is placed."""

import logging
import time

from router.errors import RequestError
from router.fleet.engine import Engine
from router.handoff.dialects.base import Dialect
from router.handoff.dialects.mooncake import Mooncake
from router.handoff.dialects.nixl import Nixl
from router.handoff.dialects.sglang import Sglang
from router.handoff.dialects.shared_store import SharedStore
from router.handoff.dialects.trtllm import Trtllm
from router.handoff.request import Request
from router.placement.placer import Placer
from router.placement.pools import usable
from router.transport.links import Links

logger = logging.getLogger(__name__)

DEFAULT_DIALECT = "nixl"
DIALECTS: dict[str, type[Dialect]] = {
    "nixl": Nixl,
    "mooncake": Mooncake,
    "shared-store": SharedStore,
    "sglang": Sglang,
    "trtllm": Trtllm,
}

_OWNERS = {"sglang": "sglang", "tensorrt_llm": "trtllm"}
_STORES = ("Example", "HF3FSKV", "LMCacheMP", "MooncakeStore")
_CONNECTORS = {
    **{name: name for name in DIALECTS},
    **{f"Nixl{mode}Connector": "nixl" for mode in ("", "Pull", "Push")},
    **{f"{store}Connector": "shared-store" for store in _STORES},
    "LMCacheConnectorV1": "shared-store",
    "MooncakeConnector": "mooncake",
}


def revealed_dialect(engine: Engine) -> str | None:
    """By the owner that /v1/models names, or else by the record's connector. vLLM shows it nowhere else."""
    owner = next((card.get("owned_by") for card in engine.models.values()), None)
    connector = engine.report.state.kv_connector if engine.report else None
    return _OWNERS.get(str(owner)) or _CONNECTORS.get(connector or "")


class Dialects(dict[str, Dialect]):
    def __init__(self, placer: Placer, links: Links, chosen: str | None = None, key: str | None = None) -> None:
        super().__init__({name: kind(links, key) for name, kind in DIALECTS.items()})
        self._placer = placer
        self._fleet = placer.fleet
        self._version = -1
        self._chosen = chosen
        self._in_use: set[str] = set()
        self._contradicting: set[Engine] = set()
        self._fleet.dialect = chosen or DEFAULT_DIALECT
        self.detect()

    def detect(self) -> None:
        """Call about ten times a second. An engine that reveals nothing is taken to be like the others."""
        revealed = {engine: revealed_dialect(engine) for engine in self._fleet}
        agreed = _agreed(revealed)
        for engine, name in revealed.items():
            self._assign(engine, self._chosen or name or agreed.get(_model_of(engine), DEFAULT_DIALECT))
        self._in_use = {engine.dialect for engine in revealed}
        contradicting = {engine for engine, name in revealed.items() if name not in (None, engine.dialect)}
        for engine in contradicting - self._contradicting:
            logger.warning(
                "%s seems to speak %s, but --kv-connector is %s", engine.name, revealed[engine], self._chosen
            )
        self._contradicting, self._version = contradicting, self._fleet.version

    def screen(self, request: Request) -> None:
        """Settles whether the request may be handed over. Raises RequestError if it can't be served in any way."""
        if self._version != self._fleet.version:
            self.detect()
        pools = self._placer.pools(request.demand.model)
        if request.route.work == "none" and not pools.alone:  # any worker can tokenize
            members = usable(pools.decode, (), time.monotonic())
            request.home = min(members, key=lambda engine: len(engine.ledger.open), default=None)
            return
        for name in self._in_use if len(self._in_use) == 1 else {engine.dialect for engine in pools.prefill}:
            if (obstacle := self[name].obstacle(request)) is not None:
                request.demand.splittable = False
                if pools.decode and not pools.alone:
                    why = f"{obstacle} can't be served by a hand-off, and {name} workers serve nothing without one"
                    raise RequestError(400, "unsupported_by_engine", why)
                return
        request.demand.splittable |= not pools.alone

    def _assign(self, engine: Engine, name: str) -> None:
        legs = self[name].legs(engine)
        if (name, legs) == (engine.dialect, engine.legs):
            return
        engine.dialect, engine.legs = name, legs
        self._fleet.changed()
        logger.info("%s speaks %s", engine.name, name)
        if engine.role in ("prefill", "decode") and engine.role not in legs:
            logger.warning(
                "%s can't take a %s leg with the role or connector that it reports", engine.name, engine.role
            )


def _agreed(revealed: dict[Engine, str | None]) -> dict[str | None, str]:
    """The one dialect of each model's vLLM engines, and of the whole fleet for an engine that lists no model yet."""
    found: dict[str | None, set[str]] = {}
    for engine, name in revealed.items():
        if name is not None:
            found.setdefault(None, set()).add(name)
            if name not in _OWNERS.values():
                found.setdefault(_model_of(engine), set()).add(name)
    return {model: names.pop() for model, names in found.items() if len(names) == 1}


def _model_of(engine: Engine) -> str | None:
    return next(iter(engine.models), None)

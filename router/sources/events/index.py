"""The exact prefix index: follows each engine's KV events, and answers for those whose caches it knows."""

import asyncio
import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from router.fleet.engine import Engine
from router.fleet.fleet import Fleet
from router.placement.demand import Demand
from router.placement.offer import Offer, Plan
from router.placement.tiers import GPU, Depths
from router.sources.counts import Counts
from router.sources.events.base import EventsError, EventSource, Session
from router.sources.events.blocks import Blocks
from router.sources.events.publishers import GivenPorts, follow_sglang, follow_vllm
from router.sources.events.tokens import MAX_BLOCKS, PromptTokens
from router.sources.events.trtllm import follow_trtllm
from router.sources.watch import Watch
from router.transport.address import Address
from router.transport.links import Links
from router.transport.reply import TransportError

logger = logging.getLogger(__name__)

RETRY_S = 1.0
SEARCH_PAUSE_S = 15.0
_TRIM_PERIOD_S = 0.2
_MAX_EXPECTED = 32
_NO_EVENTS = "it publishes none that the router can find; start it with --kv-events-config, or give --kv-events-port"


class KvIndex:
    def __init__(
        self, fleet: Fleet, links: Links, counts: Counts, *, ports: GivenPorts | None = None, max_blocks: int
    ) -> None:
        self._fleet = fleet
        self._links = links
        self._counts = counts
        self._max_blocks = max_blocks
        self._sources: list[EventSource] = [ports.follow] if ports else [follow_vllm, follow_sglang, follow_trtllm]
        self._sessions: dict[Address, Session] = {}
        self._expected: WeakKeyDictionary[Engine, deque[tuple[float, list[int]]]] = WeakKeyDictionary()
        self._watch = Watch(fleet, self._follow)

    async def run(self) -> None:
        await asyncio.gather(self._watch.run(), self._trim())

    def blocks_of(self, engine: Engine) -> Blocks | None:
        """Nothing is known of ranks that share one target, since the engine picks among them."""
        session = self._sessions.get(engine.spec.address)
        if session is None:
            return None
        if engine.spec.rank is not None:
            return session.ranks.get(engine.spec.rank)
        return next(iter(session.ranks.values())) if len(session.ranks) == 1 else None

    def followed(self, model: str | None) -> list[Engine]:
        healthy = [engine for engine in self._fleet if engine.health.status == "up" and engine.serves(model)]
        return [engine for engine in healthy if self.blocks_of(engine) is not None]

    def match(self, demand: Demand, engines: Sequence[Engine]) -> dict[Engine, Depths]:
        found = {}
        for engine in engines:
            blocks = self.blocks_of(engine)
            if blocks is None or (keys := _keys(demand, engine, blocks)) is None:
                continue
            depths = blocks.depths(keys)
            if depths is None or max(depths.values(), default=0) >= MAX_BLOCKS * blocks.block_size:
                continue
            coming = self._expected_blocks(engine, keys) * blocks.block_size
            found[engine] = {**depths, GPU: coming} if coming > depths.get(GPU, 0) else depths
        return found

    def expect(self, offer: Offer, plan: Plan) -> None:
        """Events follow a prefill. Until it ends, a prompt counts as held by the engine that it was just booked on."""
        engine = plan.prefill.engine
        blocks = self.blocks_of(engine)
        if blocks is not None and (keys := _keys(offer.demand, engine, blocks)):
            self._expected.setdefault(engine, deque(maxlen=_MAX_EXPECTED)).append((offer.now, keys))

    def _expected_blocks(self, engine: Engine, keys: list[int]) -> int:
        if not (expected := self._expected.get(engine)):
            return 0
        booked_at = {booking.booked_at for booking in engine.ledger.awaiting_token.values()}
        expected = self._expected[engine] = deque([e for e in expected if e[0] in booked_at], _MAX_EXPECTED)
        return max([_shared_blocks(keys, other) for _, other in expected], default=0)

    async def _follow(self, address: Address) -> None:
        told = None
        while True:
            engines, pause_s = self._watch.engines_at(address), RETRY_S
            if any(engine.health.status == "up" for engine in engines):
                ranks = frozenset(engine.spec.rank or 0 for engine in engines)
                problem = await self._run_session(Session(address, self._links, self._counts, ranks))
                if problem != told:
                    logger.warning("no KV events from %s, so its cache is estimated: %s", address.netloc, problem)
                told, pause_s = problem, SEARCH_PAUSE_S if problem is _NO_EVENTS else RETRY_S
            await asyncio.sleep(pause_s)

    async def _run_session(self, session: Session) -> str:
        """Returns why it ended."""
        self._sessions[session.address] = session
        try:
            for source in self._sources:
                await source(session)
        except (EventsError, TransportError) as error:
            self._counts.forgotten["disconnect"] += sum(b is not None for b in session.ranks.values())
            return str(error)
        finally:
            if self._sessions.get(session.address) is session:
                del self._sessions[session.address]
        return _NO_EVENTS

    async def _trim(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_PERIOD_S)
            caches = [(blocks, s) for s in self._sessions.values() for blocks in s.ranks.values() if blocks]
            while sum(len(blocks) for blocks, _ in caches) > self._max_blocks:
                largest, session = max(caches, key=lambda cache: len(cache[0]))
                session.forget(largest, "full")


def _keys(demand: Demand, engine: Engine, blocks: Blocks) -> list[int] | None:
    if not isinstance(demand.token_ids, PromptTokens) or not blocks.block_size:
        return None
    is_adapter = engine.models.get(demand.model or "", {}).get("parent")
    return demand.token_ids.keys(blocks.block_size, demand.model if is_adapter else None)


def _shared_blocks(keys: list[int], other: list[int]) -> int:
    return bisect_left(range(min(len(keys), len(other))), True, key=lambda position: keys[position] != other[position])

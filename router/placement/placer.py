"""Plans and books a request in one step, and follows it to its end. The proxy and the simulator both drive this:

place -> sent -> [prefilled -> sent] -> first_token -> finish
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from router.fleet.booking import Booking, Leg
from router.fleet.engine import Engine
from router.fleet.fleet import Fleet
from router.fleet.load import Load
from router.placement.demand import Demand, Usage
from router.placement.offer import Candidate, Offer, Plan, Policy, Rules
from router.placement.pools import Pools, can_split, usable
from router.placement.prefix_index import PrefixIndex

_MAX_MODELS = 1024


class NoEngineError(Exception):
    """No engine that is alive can serve the request."""


@dataclass(slots=True, eq=False)
class Assignment:
    engine: Engine
    booking: Booking


@dataclass(slots=True, eq=False)
class Placement:
    offer: Offer
    plan: Plan
    prefill: Assignment | None  # None for a local plan
    decode: Assignment  # the leg that answers the client
    fallback: bool  # local only because no hand-off could be had
    second_offer: Offer | None = None  # set if the decode target was changed when prefill ended


class Placer:
    def __init__(self, fleet: Fleet, policy: Policy, rules: Rules, index: PrefixIndex | None = None) -> None:
        self.fleet = fleet
        self.policy = policy
        self.rules = rules
        self.index = PrefixIndex() if index is None else index
        self.before_booking: Callable[[Offer, Plan], None] | None = None
        self._pools: dict[str | None, Pools] = {}
        self._pools_version = -1
        fleet.on_cache_lost.append(lambda engine: self.index.forget(engine))

    def pools(self, model: str | None) -> Pools:
        if self._pools_version != self.fleet.version or len(self._pools) > _MAX_MODELS:
            self._pools, self._pools_version = {}, self.fleet.version
        if model not in self._pools:
            self._pools[model] = Pools.of(self.fleet, model, self.rules)
        return self._pools[model]

    def place(
        self,
        demand: Demand,
        now: float,
        *,
        avoid: Collection[Engine] = (),
        fallback: bool = False,
        only: Engine | None = None,
    ) -> Placement | None:
        """None if no engine has room yet. Raises NoEngineError.

        `fallback` asks for a plan with no hand-off, after one failed. `only` is for a request whose state is there.
        """
        pools = self.pools(demand.model) if only is None else Pools((), (), [only], [only])
        prefill, decode = usable(pools.prefill, avoid, now), usable(pools.decode, avoid, now)
        if demand.splittable and not fallback and can_split(prefill, decode):
            offer = self._offer(demand, now, prefill, decode, usable(pools.local, avoid, now))
            offer.local = [c for c in offer.local if c.engine.role != "decode" or self._is_short(demand, c)]
        else:
            offer = self._offer(demand, now, (), (), usable(pools.alone, avoid, now))
            if not offer.local:
                raise NoEngineError("no engine that can serve this request is up")
            if demand.splittable and (pools.prefill or pools.decode):
                offer.local = self._fallbacks(offer, prefill_is_up=bool(prefill))
                fallback = fallback or any(c.engine.role == "decode" for c in offer.local)
        if not self._keep_those_with_room(offer):
            return None
        plan = self.policy.plan(offer)
        if self.before_booking is not None:
            self.before_booking(offer, plan)
        if plan.prefill is plan.decode:
            return Placement(offer, plan, None, self._book(demand, plan.decode, "local", now), fallback)
        first = self._book(demand, plan.prefill, "prefill", now)
        return Placement(offer, plan, first, self._book(demand, plan.decode, "decode", now), fallback)

    def sent(self, assignment: Assignment, now: float) -> None:
        assignment.booking.sent_at = now

    def prefilled(self, placement: Placement, now: float, usage: Usage, *, avoid: Collection[Engine] = ()) -> None:
        """The prefill leg has answered. If the decode leg isn't sent yet, its target may change."""
        assert placement.prefill is not None
        source, demand = placement.prefill.engine, placement.offer.demand
        source.ledger.first_token(placement.prefill.booking, now)
        source.ledger.release(placement.prefill.booking, now)
        planned = placement.decode
        if planned.booking.sent_at is not None:
            return
        engines = usable([e for e in self.pools(demand.model).decode if e is not source], avoid, now)
        if not engines or engines == [planned.engine]:
            return
        planned.engine.ledger.release(planned.booking, now)
        offer = self._offer(demand, now, (), engines, ())
        chosen = next((c for c in offer.decode if c.engine is planned.engine), None)
        target = self.policy.reconsider(offer, chosen) if chosen else self.policy.pick(demand, offer.decode, "decode")
        placement.decode = self._book(demand, target, "decode", now)
        if target is not chosen:
            placement.second_offer = offer

    def first_token(self, placement: Placement, now: float) -> None:
        """The answering leg's first event, or its whole reply if it isn't streamed."""
        engine, booking = placement.decode.engine, placement.decode.booking
        engine.ledger.first_token(booking, now)
        if booking.leg == "decode" and engine in self.fleet:
            self.index.insert(engine, placement.offer.demand.prefix)

    def finish(self, placement: Placement, now: float, usage: Usage | None = None) -> None:
        """Releases whatever is still booked. `usage` is None unless the answer was complete."""
        for assignment in (placement.prefill, placement.decode):
            if assignment is not None:
                assignment.engine.ledger.release(assignment.booking, now)

    def candidate(self, engine: Engine, load: Load, demand: Demand, cached_tokens: int) -> Candidate:
        stalled = load.max_prefill_remaining >= self.rules.big_prefill_tokens
        full = (load.kv_used_frac or 0.0) >= self.rules.kv_wall_frac
        return Candidate(engine, load, cached_tokens, max(demand.prompt_tokens - cached_tokens, 1), stalled, full)

    def with_live_state(self, offer: Offer) -> Offer:
        """The same offer as the feed would have it, for compare mode."""
        live = {
            c: self.candidate(c.engine, c.engine.live_load(offer.now), offer.demand, c.cached_tokens)
            for c in {*offer.prefill, *offer.decode, *offer.local}
        }
        prefill, decode, local = ([live[c] for c in each] for each in (offer.prefill, offer.decode, offer.local))
        return replace(offer, prefill=prefill, decode=decode, local=local)

    def _offer(self, demand: Demand, now: float, *pools: Sequence[Engine]) -> Offer:
        engines = dict.fromkeys(engine for pool in pools for engine in pool)
        cached = self.index.match(demand.prefix, engines)
        found = {e: self.candidate(e, e.load(now), demand, cached.get(e, 0)) for e in engines}
        return Offer(demand, now, *[[found[engine] for engine in pool] for pool in pools])

    def _is_short(self, demand: Demand, c: Candidate) -> bool:
        """Even if nothing turns out to be cached, the prefill isn't a large one."""
        within = c.load.pending_prefill_tokens + c.uncached_tokens <= self.rules.max_local_prefill_tokens
        return within and demand.prompt_tokens < self.rules.big_prefill_tokens

    def _fallbacks(self, offer: Offer, *, prefill_is_up: bool) -> list[Candidate]:
        """A decode engine takes on prefills a few at a time, and never a large one in place of a missing pool."""
        if not prefill_is_up and offer.demand.prompt_tokens >= self.rules.big_prefill_tokens:
            offer.local = [c for c in offer.local if c.engine.role != "decode"]
            if not offer.local:
                raise NoEngineError("no prefill engine is up, and the prompt is too long to prefill on a decode engine")
        return [
            c
            for c in offer.local
            if c.engine.role != "decode" or not c.load.pending_prefill_tokens or self._is_short(offer.demand, c)
        ]

    def _keep_those_with_room(self, offer: Offer) -> bool:
        """A request waits before its prefill, never between its legs. False if it has to wait."""
        offer.decode = [c for c in offer.decode if _has_room(offer.demand, c)]
        if not can_split([c.engine for c in offer.prefill], [c.engine for c in offer.decode]):
            offer.prefill = offer.decode = ()
        offer.local = [c for c in offer.local if _has_room(offer.demand, c)]
        return bool(offer.decode or offer.local)

    def _book(self, demand: Demand, target: Candidate, leg: Leg, now: float) -> Assignment:
        engine = target.engine
        uncached = 0 if leg == "decode" else target.uncached_tokens
        prefill_s = engine.speed.prefill_s(demand.prompt_tokens, uncached)
        booking_id = self.fleet.ids.new(engine.serial)
        booking = Booking(
            booking_id, leg, demand.prompt_tokens, uncached, prefill_s, now, demand.streamed or leg == "prefill"
        )
        engine.ledger.book(booking)
        if leg != "decode":
            self.index.insert(engine, demand.prefix)
        return Assignment(engine, booking)


def _has_room(demand: Demand, c: Candidate) -> bool:
    """Only a report can say no: the ledger counts a shared prefix once for every request."""
    capacity_tokens = c.engine.capacity_tokens
    if c.load.source == "ledger" or c.load.kv_used_frac is None or not capacity_tokens or not c.load.requests:
        return True
    return c.load.kv_used_frac + min(c.uncached_tokens, capacity_tokens / 2) / capacity_tokens <= 1.0

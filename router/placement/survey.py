"""Gathers what is known of some engines into an offer: their load, their caches and the session's home."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from random import Random

from router.fleet.engine import Engine
from router.fleet.fleet import Fleet
from router.fleet.load import Load
from router.placement.demand import Demand
from router.placement.offer import Candidate, Offer, Rules
from router.placement.pools import Pools
from router.placement.prefix_index import ExactIndex, PrefixIndex
from router.placement.tiers import MISS, Hit, priced

LARGE_POOL = 16
_DRAWN = 8
_MAX_SESSIONS = 30_000


class Survey:
    def __init__(self, fleet: Fleet, rules: Rules, index: PrefixIndex) -> None:
        self._fleet = fleet
        self._rules = rules
        self._index = index
        self._random = Random(rules.seed)
        self._homes: OrderedDict[int, tuple[Engine, ...]] = OrderedDict()  # by session: its last engine of each role

    def offer(self, demand: Demand, now: float, exact: ExactIndex | None, *pools: Sequence[Engine]) -> Offer:
        engines = list(dict.fromkeys([engine for pool in pools for engine in pool]))
        depths = self._index.match(demand, engines)
        if exact is not None:
            depths.update(exact.match(demand, engines))
        homes = self._homes.get(demand.session_key, ())
        found = {
            e: self.candidate(e, e.load(now), demand, priced(e, depths[e]) if e in depths else MISS, e in homes)
            for e in engines
        }
        return Offer(demand, now, *[[found[engine] for engine in pool] for pool in pools])

    def candidate(self, engine: Engine, load: Load, demand: Demand, hit: Hit, home: bool) -> Candidate:
        stalled = load.max_prefill_remaining >= self._rules.big_prefill_tokens
        full = (load.kv_used_frac or 0.0) >= self._rules.kv_wall_frac
        cached, uncached = min(hit.tokens, demand.prompt_tokens), max(demand.prompt_tokens - hit.tokens, 1)
        return Candidate(engine, load, cached, uncached, stalled, full, None, hit.cold_tokens, hit.reload_s, home)

    def remember(self, engine: Engine, demand: Demand, now: float) -> None:
        """The engine has this prompt, or will have by the time it takes another."""
        if engine not in self._fleet:
            return
        self._index.insert(engine, demand, now)
        if len(self._fleet) > LARGE_POOL:
            self._index.note_holder(engine, demand)
        if key := demand.session_key:
            self._homes[key] = (engine, *[e for e in self._homes.pop(key, ()) if e.role != engine.role])
            if len(self._homes) > _MAX_SESSIONS:
                self._homes.popitem(last=False)

    def shortlist(self, pools: Pools, demand: Demand, also: Collection[Engine] = ()) -> Pools:
        """Of a large pool: the engines that know the prompt or the session, and a few at random."""
        if len(pools.members) <= LARGE_POOL:
            return pools
        chosen = [*also, *self._homes.get(demand.session_key, ())]
        for role, engines in pools.by_role.items():
            if len(engines) <= LARGE_POOL:
                chosen += engines
            else:
                chosen += self._index.holders(role, demand) + self._random.sample(engines, _DRAWN)
        return Pools.of([e for e in dict.fromkeys(chosen) if e in pools.members], self._rules)

"""The plan that adds the least waiting, to this request and to others. `cost_model` has the terms."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

from router.fleet.booking import Leg
from router.placement.cost_model import Terms, decode_terms, handoff_terms, prefill_terms
from router.placement.demand import Demand
from router.placement.offer import Candidate, Offer, Plan, Policy, Rules, clear

T = TypeVar("T")

REASONS = ("avoided_stall", "avoided_kv_wall", "cache", "session", "load", "tie")

_TIE_FRAC = 0.002
_CLEAR_GAIN_FRAC = 0.05  # of the cost, before the decode target is changed
_MOVE_GAIN_FRAC = (
    0.3  # before a request that could stay on one engine is handed over, which leaves two copies of its KV
)


class Cost(Policy):
    shortlisted = True
    patience = 20.0

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._random = Random(rules.seed)

    def plan(self, offer: Offer) -> Plan:
        demand = offer.demand
        prefills = {c: prefill_terms(demand, c) for c in dict.fromkeys((*offer.prefill, *offer.local))}
        decodes = {c: decode_terms(demand, c) for c in dict.fromkeys((*offer.decode, *offer.local))}
        costs = {(c, c): _priced(c, "local", prefills[c] | decodes[c]) for c in offer.local}
        sources = {c: _priced(c, "prefill", prefills[c]) for c in offer.prefill}
        targets = clear(offer.decode)
        if offer.local and targets and (targets[0].stalled or targets[0].full):
            targets = [] if any(not (c.stalled or c.full) for c in offer.local) else targets
        margin = 1 + _MOVE_GAIN_FRAC * bool(offer.local)
        # The best source may be the best target too, and then the second best has a chance.
        for source in self._cheapest(sources, 2 if any(c in sources for c in targets) else 1)[::-1]:
            ready_in_s = _first_token_s(prefills[source])
            for c in targets:
                if c is not source:
                    decode_s = _priced(c, "decode", decodes[c] | handoff_terms(demand, c, ready_in_s))
                    costs[source, c] = (sources[source] + decode_s) * margin
        prefill, decode = self._cheapest(costs, 1)[0]
        first_token_s = _first_token_s(prefills[prefill])
        if prefill is not decode:
            first_token_s += sum(handoff_terms(demand, decode, first_token_s).values())
        return Plan(prefill, decode, _reason(offer, prefill, decode), first_token_s)

    def pick(self, demand: Demand, candidates: Sequence[Candidate], leg: Leg) -> Candidate:
        return self._cheapest(_leg_costs(demand, candidates, leg), 1)[0]

    def reconsider(self, offer: Offer, chosen: Candidate) -> Candidate:
        costs = _leg_costs(offer.demand, offer.decode, "decode")
        best = self._cheapest(costs, 1)[0]
        return chosen if chosen in costs and costs[chosen] <= costs[best] * (1 + _CLEAR_GAIN_FRAC) else best

    def _cheapest(self, costs: dict[T, float], count: int) -> list[T]:
        """Ties fall at random, so that routers which see the same fleet don't all choose alike."""
        random = self._random.random
        return sorted(costs, key=lambda each: costs[each] * (1 + _TIE_FRAC * random()))[:count]


def _leg_costs(demand: Demand, candidates: Sequence[Candidate], leg: Leg) -> dict[Candidate, float]:
    costs = {}
    for c in clear(candidates) if leg == "decode" else candidates:
        terms = handoff_terms(demand, c, 0.0) if leg == "decode" else prefill_terms(demand, c)
        costs[c] = _priced(c, leg, terms if leg == "prefill" else terms | decode_terms(demand, c))
    return costs


def _priced(c: Candidate, leg: Leg, terms: Terms) -> float:
    c.explain(leg, terms)
    return sum(terms.values())


def _first_token_s(prefill: Terms) -> float:
    return prefill["queue"] + prefill["prefill"]


def _reason(offer: Offer, prefill: Candidate, decode: Candidate) -> str:
    """The weightiest way in which the chosen engines differ from those passed over."""
    sources, targets = (*offer.prefill, *offer.local), (*offer.decode, *offer.local)
    if not decode.stalled and any(c.stalled for c in targets):
        return "avoided_stall"
    if not decode.full and any(c.full for c in targets):
        return "avoided_kv_wall"
    if any(c.cached_tokens < prefill.cached_tokens for c in sources):
        return "cache"
    if prefill.home:
        return "session"
    return "load" if any(c.load.requests for c in (*sources, *targets)) else "tie"

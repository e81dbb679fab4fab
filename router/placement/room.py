"""Whether an engine can take a request now. A request waits before its prefill, never between its legs."""

from router.placement.demand import Demand
from router.placement.offer import Candidate, Offer, Rules
from router.placement.pools import can_split

_LARGEST_CLAIM_FRAC = 0.1  # the engine itself queues a hand-off until the rest is free, and renews its lease


def keep_those_with_room(offer: Offer) -> bool:
    """False if the request has to wait."""
    tight = [c for c in (*offer.decode, *offer.local) if (c.load.kv_used_frac or 0.0) > 1 - _LARGEST_CLAIM_FRAC]
    if not tight:
        return bool(offer.decode or offer.local)
    offer.without_room = [c for c in dict.fromkeys(tight) if not _has_room(c)]
    offer.decode = [c for c in offer.decode if c not in offer.without_room]
    if not can_split([c.engine for c in offer.prefill], [c.engine for c in offer.decode]):
        offer.prefill = offer.decode = ()
    offer.local = [c for c in offer.local if c not in offer.without_room]
    return bool(offer.decode or offer.local)


def is_short(demand: Demand, c: Candidate, rules: Rules) -> bool:
    """Fit for a decode engine: even if nothing turns out to be cached, the prefill isn't a large one."""
    within = c.load.pending_prefill_tokens + c.uncached_tokens <= rules.max_local_prefill_tokens
    return within and demand.prompt_tokens < rules.big_prefill_tokens


def fallbacks(offer: Offer, rules: Rules) -> list[Candidate]:
    """When no hand-off can be had, a decode engine takes on prefills a few at a time."""
    return [
        c
        for c in offer.local
        if c.engine.role != "decode" or not c.load.pending_prefill_tokens or is_short(offer.demand, c, rules)
    ]


def _has_room(c: Candidate) -> bool:
    """Only a report can say no: the ledger counts a shared prefix once for every request."""
    capacity_tokens = c.engine.capacity_tokens
    if c.load.source == "ledger" or c.load.kv_used_frac is None or not capacity_tokens or not c.load.requests:
        return True
    return c.load.kv_used_frac + min(c.uncached_tokens / capacity_tokens, _LARGEST_CLAIM_FRAC) <= 1

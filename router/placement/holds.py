"""Keeps a long prefill in the router until its engine is about to be free, so that shorter ones can go first.

An engine serves prompts in the order they came. A request that would only queue there loses nothing by waiting here,
where it can still be passed, and can still go to another engine.
"""

from router.placement.demand import Demand
from router.placement.offer import Offer, Plan
from router.placement.pools import LARGE_POOL, Pools

_LEAD_TOKENS = 2048  # an engine with less than this left would take the request into its next step


class Holds:
    def __init__(self) -> None:
        self._prefills_ended = 0
        self._all_busy: tuple[Pools | None, int, float] = None, 0, 0.0

    def prefill_ended(self) -> None:
        self._prefills_ended += 1

    def still_holds(self, pools: Pools, demand: Demand, now: float) -> bool:
        """True if planning again would only come to the same: no engine can have become free since."""
        wait = demand.wait
        if wait is None or wait.cause != "turn" or now >= wait.due_at:
            return False
        busy_pools, prefills_ended, until = self._all_busy
        if busy_pools is pools and prefills_ended == self._prefills_ended and now < until:
            return True
        return wait.prefills_ended == self._prefills_ended and now < wait.retry_at

    def holds(self, pools: Pools, offer: Offer, plan: Plan, patience: float) -> bool:
        """A large pool nearly always has a free engine, and its shortlist might miss the next one."""
        demand, now, chosen = offer.demand, offer.now, plan.prefill
        if not patience or not chosen.load.prefill_backlog_s or len(pools.members) > LARGE_POOL:
            return False
        lead_s = chosen.engine.speed.prefill_s(_LEAD_TOKENS, _LEAD_TOKENS)
        if chosen.load.prefill_backlog_s <= lead_s or chosen.prefill_s <= lead_s:
            return False
        wait = demand.waiting(now + patience * chosen.prefill_s)
        if now >= wait.due_at:
            return False
        free_in_s = [c.load.prefill_backlog_s - lead_s for c in (*offer.prefill, *offer.local)]
        wait.cause, wait.prefills_ended = "turn", self._prefills_ended
        wait.retry_at = now + max(min(s for s in free_in_s if s > 0) / 2, lead_s / 2)
        if min(free_in_s) > 0:
            self._all_busy = pools, self._prefills_ended, wait.retry_at
        return True

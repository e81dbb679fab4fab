"""Stand-ins, in simulation, for the peers' policies that the router doesn't have."""

from collections.abc import Sequence

from router.fleet.booking import Leg
from router.placement.demand import Demand
from router.placement.offer import Candidate
from router.placement.policies.simple import LeastRequests


class Sticky(LeastRequests):
    """vllm-router's `sticky_least_loaded`: a session stays where it began, on the engine with fewest requests."""

    def pick(self, demand: Demand, candidates: Sequence[Candidate], leg: Leg) -> Candidate:
        return super().pick(demand, [c for c in candidates if c.home] or candidates, leg)


class FirstFree(LeastRequests):
    """smg's central queue with one prefill in flight on each engine: each takes the engine that comes free first."""

    def pick(self, demand: Demand, candidates: Sequence[Candidate], leg: Leg) -> Candidate:
        if leg == "decode":
            return super().pick(demand, candidates, leg)
        return min(candidates, key=lambda c: (c.load.prefill_backlog_s, c.uncached_tokens, c.load.requests))

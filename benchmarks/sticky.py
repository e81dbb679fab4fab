"""A stand-in, in simulation, for vllm-router's `sticky_least_loaded`."""

from collections.abc import Sequence

from router.fleet.booking import Leg
from router.placement.demand import Demand
from router.placement.offer import Candidate
from router.placement.policies.simple import LeastRequests


class Sticky(LeastRequests):
    """A session stays where it began, which was the engine with the fewest requests."""

    def pick(self, demand: Demand, candidates: Sequence[Candidate], leg: Leg) -> Candidate:
        return super().pick(demand, [c for c in candidates if c.home] or candidates, leg)

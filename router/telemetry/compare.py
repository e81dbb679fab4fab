"""Compare mode: the ledger routes, and a second copy of the policy says what it would do with live state."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from router.fleet.load import Load
from router.placement.offer import Candidate, Offer, Plan, Policy
from router.placement.placer import Placer
from router.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

Verdict = Literal["same", "tie", "stall", "kv_wall", "prefill_queue", "load", "kv_use", "no_state", "error"]
DISAGREEMENTS = ("stall", "kv_wall", "prefill_queue", "load", "kv_use")

# For each signal, the smallest gap that is more than the noise of sampling. The weightiest comes first.
_SIGNALS: tuple[tuple[Verdict, Callable[[Candidate], float], float], ...] = (
    ("stall", lambda c: c.stalled, 1),
    ("kv_wall", lambda c: c.full, 1),
    ("prefill_queue", lambda c: c.load.pending_prefill_tokens, 256),
    ("load", lambda c: c.load.requests, 1),
    ("kv_use", lambda c: c.load.kv_used_frac or 0.0, 0.05),
)
_DRIFTS: dict[str, Callable[[Load], float]] = {
    "running": lambda load: load.running,
    "waiting": lambda load: load.waiting,
    "kv_used_ratio": lambda load: load.kv_used_frac or 0.0,
    "max_prefill_remaining_tokens": lambda load: load.max_prefill_remaining,
}
_MAX_UNCLAIMED = 2048


@dataclass(slots=True)
class Comparison:
    verdict: Verdict
    prefill_engine: str | None = None  # of the plan by live state; None if that has no hand-off
    decode_engine: str | None = None


class Comparer:
    def __init__(self, placer: Placer, policy: Policy, metrics: Metrics) -> None:
        """`policy` must not be the placer's own, whose turns and random draws it would use up."""
        self._placer = placer
        self.policy = policy
        self._metrics = metrics
        self._unclaimed: dict[Candidate, Comparison] = {}
        metrics.comparisons.values.update(dict.fromkeys(zip(get_args(Verdict)), 0))
        metrics.drift.values.update(dict.fromkeys(zip(_DRIFTS), 0))
        placer.before_booking.append(self._compare)

    def take(self, plan: Plan) -> Comparison | None:
        return self._unclaimed.pop(plan.decode, None)

    def _compare(self, offer: Offer, plan: Plan) -> None:
        try:
            comparison = self._judge(offer, plan)
        except Exception:  # it may run a user's policy, and must fail no request
            if not self._metrics.comparisons.values["error",]:
                logger.exception("compare mode couldn't rank by live state; later failures are only counted")
            comparison = Comparison("error")
        self._metrics.comparisons.values[comparison.verdict,] += 1
        self._unclaimed[plan.decode] = comparison
        if len(self._unclaimed) > _MAX_UNCLAIMED:
            del self._unclaimed[next(iter(self._unclaimed))]

    def _judge(self, offer: Offer, plan: Plan) -> Comparison:
        live_offer = self._placer.with_live_state(offer)
        live_plan = self.policy.plan(live_offer)
        shadows = {c.engine: c for c in (*offer.prefill, *offer.decode, *offer.local)}
        lives = {c.engine: c for c in (*live_offer.prefill, *live_offer.decode, *live_offer.local)}
        if all(c.load.source == "ledger" for c in lives.values()):
            return Comparison("no_state")
        for engine in {plan.prefill.engine, plan.decode.engine}:
            if lives[engine].load.source != "ledger":
                self._add_drift(lives[engine].load, engine.shadow_load(offer.now))
        legs = ((plan.decode.engine, live_plan.decode.engine), (plan.prefill.engine, live_plan.prefill.engine))
        differing = [(routed, preferred) for routed, preferred in legs if routed is not preferred]
        source = None if live_plan.prefill is live_plan.decode else live_plan.prefill.engine.name
        for verdict, signal, least in _SIGNALS:
            for routed, preferred in differing:
                live_gap = signal(lives[routed]) - signal(lives[preferred])
                if live_gap >= least and live_gap - (signal(shadows[routed]) - signal(shadows[preferred])) >= least:
                    return Comparison(verdict, source, live_plan.decode.engine.name)
        return Comparison("tie" if differing else "same", source, live_plan.decode.engine.name)

    def _add_drift(self, live: Load, shadow: Load) -> None:
        self._metrics.drift_samples.values[()] += 1
        for name, signal in _DRIFTS.items():
            self._metrics.drift.values[name,] += abs(signal(live) - signal(shadow))

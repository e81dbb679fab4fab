"""What a leg costs on an engine, in seconds of waiting added to this request and to others.

docs/placement.md derives each term. All rates come from `engine.speed`, so every term scales with the hardware.
"""

from router.placement.demand import Demand
from router.placement.offer import Candidate

Terms = dict[str, float]

_BUSIEST_FRAC = 0.8
_SESSION_HINT_FRAC = 0.1


def prefill_terms(demand: Demand, c: Candidate, now: float) -> Terms:
    queue_s = c.load.prefill_backlog_s
    own_s = c.engine.speed.prefill_s(demand.prompt_tokens, c.uncached_tokens) + c.reload_s
    arrivals_per_s, busy_frac = c.engine.ledger.prefill_pace.at(now)
    return {
        "queue": queue_s,
        "prefill": own_s * (1 - _SESSION_HINT_FRAC * c.home),
        "later_arrivals": arrivals_per_s * own_s * (queue_s + own_s / 2) / (1 - min(busy_frac, _BUSIEST_FRAC)),
        "held_streams": 0.0 if c.engine.role == "prefill" else c.load.streams * own_s,
    }


def decode_terms(demand: Demand, c: Candidate, now: float) -> Terms:
    load, speed, output_tokens = c.load, c.engine.speed, demand.expected_output_tokens
    step_s = speed.step_s(load.streams + 1, load.ongoing_tokens + demand.prompt_tokens)
    slowdown_s = step_s - speed.step_s(load.streams, load.ongoing_tokens)
    _, busy_frac = c.engine.ledger.prefill_pace.at(now)
    decode_s = output_tokens * step_s
    return {
        "decode": decode_s / (1 - min(busy_frac, _BUSIEST_FRAC)),
        "slowed_streams": output_tokens * slowdown_s * load.streams,
        "kv_pressure": decode_s * _barrier(projected_kv_frac(demand, c)),
    }


def handoff_terms(demand: Demand, c: Candidate, ready_in_s: float) -> Terms:
    """An engine takes a hand-off in only once the prefills ahead of it are through."""
    return {
        "transfer": c.engine.speed.handoff_s(c.uncached_tokens + c.cold_tokens),
        "stall": max(c.load.prefill_backlog_s - ready_in_s, 0.0),
    }


def projected_kv_frac(demand: Demand, c: Candidate) -> float:
    capacity_tokens = c.engine.capacity_tokens
    if c.load.kv_used_frac is None or not capacity_tokens:
        return c.load.kv_used_frac or 0.0
    return c.load.kv_used_frac + (demand.prompt_tokens + demand.expected_output_tokens) / capacity_tokens


def _barrier(kv_frac: float) -> float:
    """Negligible below a half, 1 at 0.72, and steep but finite past the wall, so that the least bad is still found."""
    return float(kv_frac**4) / max(1 - kv_frac, 0.05)

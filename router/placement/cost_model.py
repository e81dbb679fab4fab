"""What a leg costs on an engine, in seconds of waiting added to this request and to others.

docs/placement.md derives each term. All rates come from `engine.speed`, so every term scales with the hardware.
"""

from math import log

from router.placement.demand import Demand
from router.placement.offer import Candidate
from router.placement.residents import held_turn_s

Terms = dict[str, float]

_SESSION_HINT_FRAC = 0.1
_PREEMPTION_LIFETIMES = 2.0  # the stream that loses its blocks waits for room again, and others wait behind it
_UNKNOWN_GROWTH_FRAC = 0.1


def prefill_terms(demand: Demand, c: Candidate) -> Terms:
    own_s = c.prefill_s
    hinted_s = own_s * (1 - _SESSION_HINT_FRAC) if c.home else own_s
    terms = {"queue": c.load.prefill_backlog_s, "prefill": hinted_s, "later_requests": own_s}
    if c.engine.role != "prefill":
        terms["held_streams"] = c.load.streams * own_s
    if c.residents:
        between_turns = max(c.residents - c.load.streams - c.home, 0.0)
        terms["held_turns"] = between_turns * held_turn_s(own_s, demand.turn_gap_s)
        terms["evictions"] = _evictions_s(c)
    return terms


def decode_terms(demand: Demand, c: Candidate) -> Terms:
    load, speed, output_tokens = c.load, c.engine.speed, demand.expected_output_tokens
    step_s = speed.step_s(load.streams + 1, load.ongoing_tokens + demand.prompt_tokens)
    slowdown_s = step_s - speed.step_s(load.streams, load.ongoing_tokens) if load.streams else 0.0
    decode_s = output_tokens * step_s
    return {
        "decode": decode_s,
        "slowed_streams": output_tokens * slowdown_s * load.streams,
        "exposure": c.exposure_s,
        "kv_pressure": decode_s * _kv_pressure(demand, c),
    }


def handoff_terms(demand: Demand, c: Candidate, ready_in_s: float) -> Terms:
    """An engine takes a hand-off in only once the prefills and hand-offs ahead of it are through."""
    ahead_s, late_s = c.load.prefill_backlog_s - ready_in_s, c.load.handoff_late_s
    terms = {
        "transfer": c.engine.speed.handoff_s(c.uncached_tokens + c.cold_tokens),
        "stall": ahead_s if ahead_s > late_s else late_s,
    }
    if c.residents:
        terms["evictions"] = _evictions_s(c)
    return terms


def _evictions_s(c: Candidate) -> float:
    """New tokens push as many out. As residents fill the cache, those are ever more likely to be wanted again."""
    return c.prefill_s * min(c.resident_frac, 1.2) ** 6


def _kv_pressure(demand: Demand, c: Candidate) -> float:
    """In lifetimes of a stream: the wait for enough streams to end, and the risk that those left outgrow the pool."""
    used, need, growth = c.load.kv_used_frac or 0.0, 0.0, _UNKNOWN_GROWTH_FRAC
    if capacity_tokens := c.engine.capacity_tokens:
        need = demand.prompt_tokens / capacity_tokens
        growth = (c.load.streams + 1) * (demand.expected_output_tokens or 1) / capacity_tokens
    if (spare := 1.0 - used - need) >= 0.0:
        return _PREEMPTION_LIFETIMES * growth * growth / (growth * growth + spare * spare)
    return _PREEMPTION_LIFETIMES / 2 + max(used - 1, 0.0) + log(max(min(used, 1.0) / max(1 - need, 0.05), 1.0))

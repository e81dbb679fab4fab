"""An engine's load from its ledger alone, or from its record corrected by the ledger."""

from engine_state.record import EngineState
from router.fleet.ledger import Ledger
from router.fleet.load import Load
from router.fleet.reports import Report
from router.fleet.speed import Speed


def shadow_load(ledger: Ledger, capacity_tokens: int | None, now: float) -> Load:
    waiting = len(ledger.awaiting_token)
    held_tokens = ledger.prompt_tokens + ledger.generated_tokens
    load = Load("ledger", len(ledger.open) - waiting, waiting, ongoing_tokens=held_tokens - ledger.prefill_leg_tokens)
    load.at, load.streams = now, len(ledger.open) - ledger.prefill_legs
    if capacity_tokens:
        load.kv_used_frac = held_tokens / capacity_tokens
    _add_own_prefills(load, ledger, {}, now)
    return load


def reported_load(report: Report, ledger: Ledger, speed: Speed, capacity_tokens: int | None, now: float) -> Load:
    state = report.state
    gone = [booking for booking in ledger.ended.values() if booking.acknowledged_at is not None]
    coming = ledger.unacknowledged.values()
    started = sum([booking.first_token_at is not None for booking in coming])
    running = state.num_running + started - len(gone)
    waiting = state.num_waiting + len(coming) - started + min(running, 0)
    load = Load(report.source, max(running, 0), max(waiting, 0), state.gpu_kv_used_frac, age_s=now - report.received_at)
    load.at, load.streams = now, max(load.requests - ledger.prefill_legs, 0)

    # A finished prefill leg keeps its blocks until the decode engine has read them.
    change = sum([b.held_tokens for b in coming if b.leg != "prefill"])
    change -= sum([b.held_tokens for b in gone if b.leg != "prefill"])
    if state.ongoing_decode_tokens is None:
        load.ongoing_tokens = ledger.prompt_tokens + ledger.generated_tokens - ledger.prefill_leg_tokens
    else:
        load.ongoing_tokens = max(state.ongoing_decode_tokens + change, 0)
    if capacity_tokens and load.kv_used_frac is not None:
        load.kv_used_frac = max(load.kv_used_frac + change / capacity_tokens, 0.0)
    elif capacity_tokens:
        load.kv_used_frac = load.ongoing_tokens / capacity_tokens
    _add_prefills(load, state, ledger, speed, now)
    return load


def _add_prefills(load: Load, state: EngineState, ledger: Ledger, speed: Speed, now: float) -> None:
    """The record tells of other people's prefills, and how far the router's own have come."""
    own_remaining: dict[str, int] = {}
    largest = largest_done = 0
    for prefill in state.prefills or ():
        remaining = max(prefill.prompt_tokens - prefill.computed_tokens, 0)
        booking = ledger.find(prefill.id)
        if prefill.phase == "receiving":
            load.ongoing_tokens += prefill.prompt_tokens
        elif booking is not None and booking.id in ledger.awaiting_token:
            if prefill.phase == "running":
                own_remaining[booking.id] = remaining
        elif booking is not None and booking.streamed and booking.first_token_at is not None:
            largest_done = max(largest_done, remaining)
        else:
            load.pending_prefill_tokens += remaining
            load.prefill_backlog_s += speed.prefill_s(prefill.prompt_tokens, remaining)
            largest = max(largest, remaining if prefill.phase == "running" else 0)
    load.foreign_prefill_tokens = load.pending_prefill_tokens
    load.max_prefill_remaining = largest if state.max_prefill_remaining <= largest_done else state.max_prefill_remaining
    _add_own_prefills(load, ledger, own_remaining, now)

    # What the record counts but doesn't list can't be told apart from the router's own.
    unlisted = load.max_prefill_remaining if state.prefills else state.pending_prefill_tokens or 0
    unlisted = max(unlisted, load.max_prefill_remaining)
    if unlisted > load.pending_prefill_tokens:
        load.pending_prefill_tokens = unlisted
        load.prefill_backlog_s = max(load.prefill_backlog_s, speed.prefill_s(load.max_prefill_remaining, unlisted))


def _add_own_prefills(load: Load, ledger: Ledger, reported_remaining: dict[str, int], now: float) -> None:
    at_head = True
    for booking in ledger.awaiting_token.values():
        if not booking.uncached_tokens:
            continue
        remaining = reported_remaining.get(booking.id, booking.uncached_tokens)
        remaining_s = booking.prefill_s * remaining / booking.uncached_tokens
        if at_head and booking.id not in reported_remaining:
            elapsed_s = now - max(booking.booked_at, ledger.last_prefill_at)
            remaining_s = max(remaining_s - elapsed_s, remaining_s / 10)
        at_head = False
        load.pending_prefill_tokens += remaining
        load.prefill_backlog_s += remaining_s
        load.max_prefill_remaining = max(load.max_prefill_remaining, remaining)

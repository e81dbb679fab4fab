"""An engine's load from its ledger alone, or from its record corrected by the ledger."""

from engine_state.record import MAX_LISTED
from router.fleet.ledger import Ledger
from router.fleet.load import Load
from router.fleet.reports import Report
from router.fleet.speed import Speed


def shadow_load(ledger: Ledger, capacity_tokens: int | None, now: float) -> Load:
    waiting = len(ledger.awaiting_token)
    held_tokens = ledger.prompt_tokens + ledger.generated_tokens
    load = Load("ledger", len(ledger.open) - waiting, waiting, ongoing_tokens=held_tokens - ledger.prefill_leg_tokens)
    load.at, load.streams = now, len(ledger.open) - ledger.prefill_legs
    _add_handoffs(load, ledger, now)
    if capacity_tokens:
        load.kv_used_frac = (held_tokens - load.promised_tokens) / capacity_tokens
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
    _add_handoffs(load, ledger, now)
    decoding_tokens = load.ongoing_tokens
    _add_prefills(load, report, ledger, speed, now)
    if capacity_tokens:
        needed_frac = (load.ongoing_tokens - load.promised_tokens) / capacity_tokens
        if load.kv_used_frac is None:
            load.kv_used_frac = needed_frac
        else:
            # A request that awaits its KV may or may not have its blocks yet.
            used_frac = max(load.kv_used_frac + (change - load.promised_tokens) / capacity_tokens, 0.0)
            receiving_frac = (load.ongoing_tokens - decoding_tokens) / capacity_tokens
            load.kv_used_frac = min(max(used_frac, needed_frac), used_frac + receiving_frac)
    return load


def _add_handoffs(load: Load, ledger: Ledger, now: float) -> None:
    for booking in ledger.awaiting_token.values():
        if booking.leg != "decode":
            continue
        if booking.sent_at is None:
            load.promised_tokens += booking.prompt_tokens
        elif load.source == "ledger":
            load.handoff_late_s = max(load.handoff_late_s, now - booking.sent_at - booking.prefill_s)


def _add_prefills(load: Load, report: Report, ledger: Ledger, speed: Speed, now: float) -> None:
    """The record tells of other people's prefills, and how far the router's own have come."""
    state, step_age_s = report.state, now - report.sampled_at
    progress: dict[str, tuple[int, float]] = {}  # tokens and seconds left
    if state.prefills is not None and len(state.prefills) < MAX_LISTED:
        progress = {b.id: (0, 0.0) for b in ledger.awaiting_token.values() if b.acknowledged_at is not None}
    largest = largest_done = 0
    for prefill in state.prefills or ():
        remaining = max(prefill.prompt_tokens - prefill.computed_tokens, 0)
        booking = ledger.find(prefill.id)
        if prefill.phase == "receiving":
            load.ongoing_tokens += prefill.prompt_tokens
        elif booking is not None and booking.id in ledger.awaiting_token:
            progress.pop(booking.id, None)
            if prefill.phase == "running":
                progress[booking.id] = remaining, _less(speed.prefill_s(prefill.prompt_tokens, remaining), step_age_s)
                step_age_s = 0.0
        elif booking is not None and booking.streamed and booking.first_token_at is not None:
            largest_done = max(largest_done, remaining)
        else:
            load.pending_prefill_tokens += remaining
            load.prefill_backlog_s += speed.prefill_s(prefill.prompt_tokens, remaining)
            largest = max(largest, remaining if prefill.phase == "running" else 0)
    load.foreign_prefill_tokens = load.pending_prefill_tokens
    load.max_prefill_remaining = largest if state.max_prefill_remaining <= largest_done else state.max_prefill_remaining
    _add_own_prefills(load, ledger, progress, now)

    # What the record counts but doesn't list can't be told apart from the router's own.
    unlisted = load.max_prefill_remaining if state.prefills else state.pending_prefill_tokens or 0
    unlisted = max(unlisted, load.max_prefill_remaining)
    if unlisted > load.pending_prefill_tokens:
        load.pending_prefill_tokens = unlisted
        load.prefill_backlog_s = max(load.prefill_backlog_s, speed.prefill_s(load.max_prefill_remaining, unlisted))


def _add_own_prefills(load: Load, ledger: Ledger, progress: dict[str, tuple[int, float]], now: float) -> None:
    at_head = True
    for booking in ledger.awaiting_token.values():
        if not booking.uncached_tokens:
            continue
        remaining, remaining_s = progress.get(booking.id) or (booking.uncached_tokens, booking.prefill_s)
        if at_head and booking.id not in progress:
            elapsed_s = now - max(booking.booked_at, ledger.last_prefill_at)
            remaining_s = _less(remaining_s, elapsed_s) if booking.streamed else max(remaining_s - elapsed_s, 0.0)
        at_head = False
        load.pending_prefill_tokens += remaining
        load.prefill_backlog_s += remaining_s
        load.max_prefill_remaining = max(load.max_prefill_remaining, remaining)


def _less(predicted_s: float, elapsed_s: float) -> float:
    """Work that is overdue is still not done."""
    return max(predicted_s - elapsed_s, predicted_s / 10)

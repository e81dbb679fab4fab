"""An engine's load from its ledger alone, or from its record corrected by the ledger."""

from engine_state.record import MAX_LISTED
from router.fleet.ledger import Ledger
from router.fleet.load import Load
from router.fleet.reports import Report
from router.fleet.speed import Speed


def shadow_load(ledger: Ledger, capacity_tokens: int | None, now: float) -> Load:
    waiting = len(ledger.awaiting_token)
    held_tokens = ledger.prompt_tokens + ledger.generated_tokens
    load = Load("ledger", len(ledger.open) - waiting, waiting)
    load.at, load.streams = now, len(ledger.open) - ledger.prefill_legs
    load.ongoing_tokens = held_tokens - ledger.prefill_leg_tokens
    if waiting:
        _add_handoffs(load, ledger, now)
        _add_own_prefills(load, ledger, {}, now)
    if capacity_tokens:
        load.kv_used_frac = (held_tokens - load.promised_tokens) / capacity_tokens
    return load


def reported_load(report: Report, ledger: Ledger, speed: Speed, capacity_tokens: int | None, now: float) -> Load:
    state = report.state
    running, waiting, new_tokens = state.num_running - ledger.gone, state.num_waiting, -ledger.gone_tokens
    for booking in ledger.unacknowledged.values():
        if booking.first_token_at is None:
            waiting += 1
        else:
            running += 1
        if booking.leg != "prefill":
            new_tokens += booking.prompt_tokens + booking.generated
    if running < 0:
        running, waiting = 0, max(waiting + running, 0)
    load = Load(report.source, running, waiting, state.gpu_kv_used_frac)
    load.at, load.age_s = now, now - report.received_at
    load.streams = max(running + waiting - ledger.prefill_legs, 0)
    if state.ongoing_decode_tokens is None:
        decoding_tokens = ledger.prompt_tokens + ledger.generated_tokens - ledger.prefill_leg_tokens
    else:
        decoding_tokens = max(state.ongoing_decode_tokens + new_tokens, 0)
    load.ongoing_tokens = decoding_tokens
    if ledger.awaiting_token or state.prefills or state.max_prefill_remaining or state.pending_prefill_tokens:
        if len(ledger.open) > ledger.prefill_legs:
            _add_handoffs(load, ledger, now)
        _add_prefills(load, report, ledger, speed, now)
    if capacity_tokens:
        _correct_kv(load, new_tokens, load.ongoing_tokens - decoding_tokens, capacity_tokens)
    return load


def _correct_kv(load: Load, new_tokens: int, receiving_tokens: int, capacity_tokens: int) -> None:
    needed_frac = (load.ongoing_tokens - load.promised_tokens) / capacity_tokens
    if load.kv_used_frac is None:
        load.kv_used_frac = needed_frac
        return
    load.kv_used_frac = used_frac = max(load.kv_used_frac + (new_tokens - load.promised_tokens) / capacity_tokens, 0.0)
    if receiving_tokens:  # which may or may not have their blocks yet
        load.kv_used_frac = min(max(used_frac, needed_frac), used_frac + receiving_tokens / capacity_tokens)


def _add_handoffs(load: Load, ledger: Ledger, now: float) -> None:
    for booking in ledger.awaiting_token.values():
        if booking.leg != "decode":
            continue
        if booking.sent_at is None:
            load.promised_tokens += booking.prompt_tokens
        elif load.source == "ledger" and not booking.of_peer:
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
    at_head, tokens, seconds, largest = True, 0, 0.0, load.max_prefill_remaining
    for booking in ledger.awaiting_token.values():
        if not (remaining := booking.uncached_tokens):
            continue
        remaining_s = booking.prefill_s
        if booking.id in progress:
            remaining, remaining_s = progress[booking.id]
        elif at_head:
            elapsed_s = now - max(booking.booked_at, ledger.last_prefill_at)
            remaining_s = _less(remaining_s, elapsed_s) if booking.streamed else max(remaining_s - elapsed_s, 0.0)
        at_head = False
        tokens += remaining
        seconds += remaining_s
        if remaining > largest:
            largest = remaining
    load.pending_prefill_tokens += tokens
    load.prefill_backlog_s += seconds
    load.max_prefill_remaining = largest


def _less(predicted_s: float, elapsed_s: float) -> float:
    """Work that is overdue is still not done."""
    return max(predicted_s - elapsed_s, predicted_s / 10)

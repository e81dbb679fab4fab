"""What is kept as a running total, or multiplied out, agrees with the long way."""

from random import Random

import pytest

from engine_state.record import EngineState
from router.fleet.booking import Booking
from router.fleet.ledger import Ledger
from router.fleet.reports import Report
from router.fleet.speed import Fits, Speed, handoff_terms, prefill_terms, step_terms


@pytest.mark.parametrize("seed", range(5))
def test_the_ledgers_totals_follow_its_bookings(seed):
    draw, ledger = Random(seed), Ledger()
    for now in range(400):
        leg, tokens = draw.choice(["prefill", "decode", "local"]), draw.randrange(1, 999)
        uncached, streamed = 0 if leg == "decode" else tokens, draw.random() < 0.8
        ledger.book(Booking(f"<{now}>", leg, tokens, uncached, 1.0, now, streamed, draw.choice([now, now, None])))
        some = draw.choice(list(ledger.open.values()))
        ledger.first_token(draw.choice(list(ledger.open.values())), now)
        if draw.random() < 0.8:
            ledger.release(some, now)
        if draw.random() < 0.2:
            ledger.settle(Report.of(EngineState(now, 0, 0, None, 0, seen_requests=(some.id,)), "feed", now))
            ledger.tick(now)
        if draw.random() < 0.01:
            ledger.lose_all(now - 5, now)
        waiting, unheard = list(ledger.awaiting_token.values()), list(ledger.unacknowledged.values())
        assert list(ledger.prefilling.values()) == [b for b in waiting if b.uncached_tokens]
        assert list(ledger.handoffs.values()) == [b for b in waiting if b.leg == "decode"]
        assert set(ledger.unacknowledged_streams.values()) == {b for b in unheard if b.first_token_at is not None}
        assert ledger.unacknowledged_tokens == sum(b.prompt_tokens for b in unheard if b.leg != "prefill")


def test_speeds_are_their_terms_weighted_whoever_learned_last():
    draw, fits = Random(0), Fits()
    speeds = [Speed(fits), Speed(fits)]
    for _ in range(100):
        learner, tokens = draw.choice(speeds), draw.randrange(1, 50_000)
        learner.prefill.learn(prefill_terms(tokens, tokens / 2), draw.random())
        learner.step.learn(step_terms(8, tokens), draw.random() / 20)
        learner.handoff.learn(handoff_terms(tokens), draw.random() / 5)
        for speed in speeds:
            assert speed.prefill_s(9000, 700) == pytest.approx(speed.prefill.seconds(prefill_terms(9000, 700)))
            assert speed.step_s(5, 9000) == pytest.approx(speed.step.seconds(step_terms(5, 9000)))
            assert speed.handoff_s(700) == pytest.approx(speed.handoff.seconds(handoff_terms(700)))

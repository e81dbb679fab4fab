from random import Random

import pytest

from engine_state.record import Prefill
from tests.support.placing import Table, prompt


def engine_id(placement):
    return f"chatcmpl-{placement.decode.booking.id}-0"


def test_a_booking_counts_once_before_during_and_after_the_records_that_list_it():
    table = Table("r1")
    lists = {"seen_requests": (), "finished_requests": ()}
    table.report("r1", running=2, **lists)
    placement = table.start(prompt(("a", 100)))
    assert table.load("r1").requests == 3
    table.report("r1", running=3, seen_requests=(engine_id(placement),), finished_requests=())
    assert table.load("r1").requests == 3
    table.placer.finish(placement, table.now)
    assert table.load("r1").requests == 2
    table.report("r1", running=2, seen_requests=(), finished_requests=(engine_id(placement),))
    assert table.load("r1").requests == 2


def test_a_heartbeat_acknowledges_nothing():
    table = Table("r1")
    table.report("r1")
    table.start(prompt(("a", 100)))
    table.now += 1.5
    table.report("r1", sample_age_s=1.6)
    assert table.load("r1").requests == 1


def test_a_record_without_ids_acknowledges_what_had_its_first_token_before_it():
    table = Table("r1")
    table.start(prompt(("a", 100)))
    table.place(prompt(("b", 100)))
    table.now += 0.1
    table.report("r1", running=1)
    assert (table.load("r1").running, table.load("r1").waiting) == (1, 1)


@pytest.mark.parametrize("names", ["p1 p2 d1 d2", "m1 m2 m3"])
def test_counters_return_to_zero_after_aborts_in_every_phase(names):
    table, random, live = Table(names), Random(1), []
    for number in range(500):
        placement = table.place(prompt((number, random.randrange(1, 30_000))))
        phase = random.randrange(3)
        if phase and placement.prefill:
            table.prefill(placement)
        if phase == 2:
            table.placer.first_token(placement, table.now)
            placement.decode.booking.generated = 7
        table.now += 0.01
        table.fleet.tick(table.now)
        live.append(placement)
        if len(live) > 20:
            table.placer.finish(ended := live.pop(random.randrange(20)), table.now)
            table.placer.finish(ended, table.now)
    assert sum(table.load(name).requests for name in names.split()) >= 20
    for placement in live:
        table.placer.finish(placement, table.now)
    for name in names.split():
        load = table.load(name)
        assert (load.requests, load.streams, load.ongoing_tokens, load.pending_prefill_tokens) == (0, 0, 0, 0)
        assert (load.prefill_backlog_s, load.promised_tokens) == (0, 0)


def test_a_decode_leg_takes_no_kv_until_it_is_sent():
    table = Table("p1 d1")
    table.report("d1", kv=0.25, capacity=32_000)
    placement = table.place(prompt(("a", 16_000)))
    assert table.load("d1").kv_used_frac == 0.25
    table.prefill(placement)
    assert table.load("d1").kv_used_frac == 0.75


def test_requests_that_await_their_kv_are_load():
    table = Table("p1 d1 d2")
    awaiting = tuple(Prefill(f"other-{number}", "receiving", 1000) for number in range(50))
    table.report("d1", waiting=50, capacity=64_000, prefills=awaiting, ongoing_decode_tokens=0)
    table.report("d2", running=5, kv=0.1, capacity=64_000, ongoing_decode_tokens=6400)
    assert table.load("d1").kv_used_frac == pytest.approx(50 / 64)
    assert table.place(prompt(("a", 1000))).decode.engine.name == "d2"


def test_the_backlog_follows_the_record_and_ends_with_a_prefill_that_it_no_longer_lists():
    table = Table("r1")
    demand = prompt(("a", 60_000))
    demand.streamed = False
    placement = table.place(demand)
    whole_s = table.load("r1").prefill_backlog_s
    table.report("r1", 1, stall=20_000, prefills=(Prefill(engine_id(placement), "running", 60_000, 40_000),))
    assert whole_s / 3 < table.load("r1").prefill_backlog_s < whole_s * 0.6
    table.report("r1", 1, prefills=())
    assert table.load("r1").prefill_backlog_s == 0


def test_a_restart_drops_the_bookings_and_the_cache_of_the_last_life():
    table = Table("r1")
    table.start(prompt(("a", 4000)))
    table.report("r1", running=1, boot_id="first")
    table.now += 1
    table.report("r1", boot_id="second")
    assert table.load("r1").requests == 0
    assert table.hit("r1", prompt(("a", 4000))).cached_tokens == 0


def test_a_silent_engine_keeps_its_stall_while_others_publish_and_then_gets_a_trial():
    table = Table("p1 d1 d2")
    table.report("d1", running=1, stall=20_000)
    for seconds, stalled in ((5, True), (6, False)):
        table.now += seconds
        table.report("d2")
        assert table.load("d1").source == "ledger"
        assert (table.load("d1").max_prefill_remaining == 20_000) == stalled


def test_when_all_publishers_pause_the_ledger_takes_over_and_hands_back():
    table = Table("p1 d1 d2")
    table.report("p1 d1 d2", running=9, stall=20_000)
    table.now += 5
    placement = table.start(prompt(("a", 100)))
    load = table.load(placement.decode.engine.name)
    assert (load.source, load.requests, load.max_prefill_remaining) == ("ledger", 1, 0)
    table.report("p1 d1 d2")
    assert table.load("d1").source == "feed"


@pytest.mark.parametrize("factor", [0.1, 10])
def test_prefill_speed_is_learned_on_much_faster_and_slower_hardware(factor):
    table, random = Table("p1 p2 d1"), Random(2)

    def true_s(tokens):
        return factor * (0.05 + tokens * (1 + tokens / 14_000) / 25_000)

    for number in range(150):
        placement = table.place(prompt((number, tokens := random.choice([300, 2000, 9000, 40_000]))))
        table.now += true_s(tokens) * (30 if number == 70 else 1)
        table.prefill(placement)
        table.placer.finish(placement, table.now)
    for tokens in (2000, 40_000):
        assert table["p1"].speed.prefill_s(tokens, tokens) == pytest.approx(true_s(tokens), rel=0.3)

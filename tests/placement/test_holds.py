import pytest

from tests.support.placing import Table, prompt


@pytest.fixture
def busy():
    table = Table("p1 p2 d1")
    return table, [table.place(prompt((number, 30_000))) for number in range(2)]


def test_a_long_prefill_waits_unbooked_and_takes_whichever_engine_comes_free(busy):
    table, running = busy
    demand = prompt(("long", 20_000))
    assert table.place(demand, may_hold=True) is None
    assert not demand.bars_others(table.now)
    assert sum(len(engine.ledger.open) for engine in table.fleet) == 4
    table.prefill(running[1])
    assert table.place(demand, may_hold=True).prefill.engine is running[1].prefill.engine


def test_a_short_prefill_is_never_held(busy):
    assert busy[0].place(prompt(("short", 500)), may_hold=True) is not None


def test_a_hold_ends_when_the_request_is_due():
    table, demand = Table("p1 d1"), prompt(("long", 3000))
    due_at = table.placer.due_at(demand, table.now)
    for table.now, held in ((due_at - 0.01, True), (due_at, False)):
        table.report("p1", running=1, stall=100_000)
        assert (table.place(demand, may_hold=True) is None) == held


def test_shorter_and_cached_prompts_go_first_but_not_for_ever(busy):
    table, _ = busy
    long_due_at = table.placer.due_at(prompt(("long", 30_000)), table.now)
    assert table.placer.due_at(prompt(("short", 3000)), table.now + 1) < long_due_at
    assert table.placer.due_at(prompt((0, 30_000), ("more", 500)), table.now + 1) < long_due_at
    assert table.placer.due_at(prompt(("short", 3000)), long_due_at) > long_due_at


def test_other_policies_hold_nothing_and_keep_the_order_of_arrival():
    table = Table("p1 d1", "least_requests")
    assert all(table.place(prompt((number, 30_000)), may_hold=True) for number in range(3))
    assert table.placer.due_at(prompt(("long", 30_000)), table.now) == table.now


def test_a_prefill_waits_while_it_would_take_every_decode_engine_to_the_wall():
    table, demand = Table("p1 d1 d2"), prompt(("a", 12_000))
    table.report("d1 d2", running=3, kv=0.7, capacity=40_000)
    assert table.place(demand, may_hold=True) is None
    table.now += 1
    table.report("d2", running=2, kv=0.4, capacity=40_000)
    assert table.place(demand, may_hold=True).decode.engine.name == "d2"


def test_with_no_room_anywhere_an_overdue_request_bars_those_behind_it():
    table, demand = Table("p1 d1"), prompt(("a", 12_000))
    table.report("d1", running=3, kv=0.99, capacity=40_000)
    due_at = table.placer.due_at(demand, table.now)
    assert table.place(demand) is None
    assert not demand.bars_others(table.now) and demand.bars_others(due_at)


def test_another_routers_request_that_is_due_sooner_has_the_first_claim_but_not_for_long():
    first, second = Table("p1 d1"), Table("p1 d1")
    first.placer.on_note = lambda note: second.placer.peers.apply(note, second.now)
    running = first.place(prompt(("running", 30_000)))
    assert first.place(prompt(("short", 5000)), may_hold=True) is None
    first.prefill(running)
    long = prompt(("long", 30_000))
    assert second.place(long, may_hold=True) is None
    second.now += 1
    assert second.place(long, may_hold=True) is not None

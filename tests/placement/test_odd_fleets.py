"""Fleets and moments that are rare, and that placement must still get right."""

import pytest

from engine_state.record import Prefill
from router.placement.demand import Usage
from router.placement.policies import POLICIES
from router.placement.queue import Queue, QueueLimits
from tests.support.placing import Table, prompt


def two_routers(names):
    first, second = Table(names), Table(names)
    first.placer.on_note = lambda note: second.placer.peers.apply(note, second.now)
    return first, second


@pytest.mark.parametrize("policy", POLICIES)
def test_a_stalled_engine_takes_the_handoff_when_the_only_clear_one_must_prefill(policy):
    table = Table("m1 d1", policy, disaggregate="always")
    table.report("d1", running=1, stall=40_000)
    placement = table.place(prompt(("a", 1000)))
    assert (placement.prefill.engine.name, placement.decode.engine.name) == ("m1", "d1")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_failing_engine_serves_nothing_alone_while_a_sound_pair_can(policy):
    table = Table("p1 d1 m1", policy)
    retried = table.serve(prompt(("a", 1000)), avoid=[table["m1"]])
    for _ in range(3):
        table["m1"].health.request_failed(table.now)
    for placement in (retried, table.serve(prompt(("b", 1000)))):
        assert placement.decode.engine.name == "d1"


def test_nothing_is_held_for_room_on_an_idle_engine():
    table = Table("p1 d1", kv_wall_frac=0.5)
    table.report("d1", capacity=40_000)
    assert table.place(prompt(("a", 30_000)), may_hold=True) is not None


def test_nothing_is_held_for_an_engine_whose_ranks_prefill_side_by_side():
    table = Table("p1 d1")
    for rank in range(4):
        table.report("p1", dp_rank=rank, dp_size=4)
    assert all(table.place(prompt((number, 30_000)), may_hold=True) for number in range(4))


@pytest.mark.parametrize("listed", [True, False])
def test_a_stall_from_outside_is_not_learned_as_slow_steps(listed):
    table = Table("p1 d1 d2")

    def answer(placements, seconds):
        table.now += seconds
        for placement in placements:
            table.placer.finish(placement, table.now, Usage(output_tokens=101))

    for number in range(20):
        answer([table.start(prompt((number, 100)))], 1.0)
    streams = [table.start(prompt((number, 100)), avoid=[table["d2"]]) for number in range(5)]
    for _ in range(50):
        prefills = (Prefill("outside", "running", 44_000),) if listed else None
        table.report("d1", running=6, stall=44_000, prefills=prefills)
        table.now += 0.1
    answer(streams, 0.5)
    assert table["d1"].speed.step_s(1, 100) == pytest.approx(table["d2"].speed.step_s(1, 100), rel=0.02)


def test_another_routers_decode_leg_is_not_late_while_its_prefill_runs():
    first, second = two_routers("p1 d1")
    first.place(prompt(("a", 100_000)))
    second.now += 10
    assert (second.load("d1").requests, second.load("d1").handoff_late_s) == (1, 0)


def test_another_routers_long_answer_counts_until_its_end_is_overdue_by_far():
    first, second = two_routers("p1 d1")
    first.start(prompt(("a", 1000)))
    queue = Queue(second.placer, QueueLimits())
    for later_s, open_bookings in ((1800, 1), (7200, 0)):
        queue.tick(second.now + later_s)
        assert len(second["d1"].ledger.open) == open_bookings


def test_other_routers_hear_the_end_of_a_request_whose_engine_restarted():
    first, second = two_routers("p1 d1")
    placement = first.start(prompt(("a", 1000)))
    for boot_id in "ab":
        first.report("d1", boot_id=boot_id)
    first.placer.finish(placement, first.now)
    assert not second["d1"].ledger.open

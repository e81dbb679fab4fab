"""Leases and transfers between two modelled engines."""

import pytest

from router.simulation.model import ReadResult
from tests.simulation.model.bench import Bench


@pytest.fixture
def prefill():
    return Bench(lease_s=12)


@pytest.fixture
def decode(prefill):
    return Bench(clock=prefill.clock, lease_s=12, max_running=1)


@pytest.fixture
def source(prefill):
    return prefill.engine.leases.source(prefill.serve(1600, 1, "a", keep_kv=True, content=1).id)


def test_a_handoff_moves_kv_and_frees_the_pinned_blocks(prefill, decode, source):
    assert prefill.engine.state().gpu_blocks_pinned == 100
    request = decode.serve(1600, 5, "a", source=source, content=1)
    assert not request.corrupt
    assert (decode.counters.transferred_tokens, decode.counters.prefilled_tokens) == (1600, 0)
    assert (prefill.engine.state().gpu_blocks_pinned, prefill.engine.state().gpu_kv_used_frac) == (0, 0)


def test_a_late_read_answers_from_wrong_kv_and_spoils_the_cache(prefill, decode, source):
    prefill.clock.run(13)
    assert (prefill.counters.expired_leases, prefill.engine.leases.pinned_blocks) == (1, 0)
    late = decode.serve(1600, 5, "a", source=source, content=1)
    assert late.corrupt and not late.failed
    assert decode.serve(3200, 5, "a").corrupt
    assert not decode.serve(3200, 5, "b").corrupt


def test_a_second_read_is_wrong(decode, source):
    assert [decode.serve(1600, 5, source=source, content=1).corrupt for _ in range(2)] == [False, True]


def test_another_prompts_kv_is_wrong(decode, source):
    assert decode.serve(1600, 5, source=source, content=2).corrupt


def test_a_decode_engine_that_steps_renews_the_lease(prefill, decode, source):
    decode.submit(100, 5000)
    request = decode.serve(1600, 5, source=source, content=1)
    assert decode.first_at[request] > 24
    assert not request.corrupt and not prefill.counters.expired_leases


def test_one_inside_a_long_step_does_not(prefill, source):
    decode = Bench(clock=prefill.clock, max_step_tokens=65536)
    decode.submit(65536, 1)
    decode.clock.run(1)
    assert decode.serve(1600, 5, source=source, content=1).corrupt


def test_a_hang_up_while_waiting_releases_the_blocks(prefill, decode, source):
    decode.submit(100, 5000)
    decode.engine.abort(decode.submit(1600, 5, source=source, content=1))
    decode.clock.run(2)
    assert (prefill.engine.leases.pinned_blocks, prefill.counters.expired_leases) == (0, 0)


def test_a_failed_transfer_fails_the_request_and_frees_its_blocks(decode):
    class Dead:
        def read(self, content, done):
            done(ReadResult.FAILED)

        def renew(self): ...

    assert decode.serve(1600, 5, source=Dead()).failed
    assert (decode.counters.failed_transfers, decode.engine.state().gpu_kv_used_frac) == (1, 0)

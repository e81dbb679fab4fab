"""Two vLLM engines with NIXL, the plugin and a lease of about 12 s. The last test kills the first engine."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass

import pytest

from tests.real.asking import ask
from tests.real.engines import RealEngine, variable
from tests.real.relay import Relay
from tests.real.test_handoff import reads_from
from tests.real.watching import Prefill, records_of, store_uri, tokens_for
from tests.support.router import Routed, routed, until

EXPIRED = "vllm:nixl_num_kv_expired_reqs_total"


@dataclass
class Rig:
    prefill: RealEngine
    decode: RealEngine
    model: str
    router: Routed
    relay: Relay
    expected: str
    lease_s: float

    async def held_request(self, **options):
        """A request whose prefill has ended, and whose decode leg the relay holds."""
        hold = self.relay.hold_next_leg()
        answer = asyncio.create_task(ask(self.router.url, self.model, **options))
        await until(lambda: hold.caught.is_set() or answer.done(), 120)
        assert hold.caught.is_set(), await answer
        return answer, hold


@pytest.fixture
async def rig(real_engines):
    """The router knows the decode engine only by the relay's address, so a first request has to tie its record."""
    prefill, decode = real_engines[:2]
    model = await prefill.model()
    expected = await ask(prefill.url, model)
    async with (
        Relay(decode.url) as relay,
        routed(prefill=[prefill], decode=[relay], engine_state_uri=store_uri()) as router,
    ):
        assert await ask(router.url, model) == expected
        await until(lambda: reads_from(router, "feed"))
        lease_s = next(iter(router.service.fleet)).report.state.kv_lease_s
        yield Rig(prefill, decode, model, router, relay, expected, lease_s)
        await router.settled()


async def test_a_hang_up_between_the_legs_frees_the_blocks(rig):
    expired = await rig.prefill.metric(EXPIRED)
    async with records_of(rig.prefill) as records:
        answer, _ = await rig.held_request(stream=True)
        held_at = time.monotonic()
        await until(lambda: records[-1][1].gpu_blocks_pinned)
        answer.cancel()
        await until(lambda: not records[-1][1].gpu_blocks_pinned, 2 * rig.lease_s)
        freed_s = time.monotonic() - held_at
    print(f"freed after {freed_s:.2f} s")
    assert freed_s < 0.9 * rig.lease_s
    assert records[-1][1].gpu_kv_used_frac == 0
    assert await rig.prefill.metric(EXPIRED) == expired


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_leg_held_past_its_lease_is_dropped_and_done_again(rig, stream):
    answer, hold = await rig.held_request(stream=stream)
    asyncio.get_running_loop().call_later(rig.lease_s + 3, hold.gate.set)
    assert await answer == rig.expected
    assert rig.lease_s / 2 < hold.dropped_after_s < rig.lease_s


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_leg_sent_into_a_step_that_outlasts_its_lease(rig, stream):
    tokens = await tokens_for(rig.decode, rig.model, 25)
    async with records_of(rig.decode) as records:
        answer, hold = await rig.held_request(stream=stream)
        step = Prefill(rig.decode, rig.model, tokens)
        await step.shown(records)
        hold.gate.set()
        await asyncio.sleep(rig.lease_s + 1)
        outlasted = not step.call.done()
        await Prefill(rig.prefill, rig.model, 256).call  # another request's KV, in blocks that the lease gave up
        assert await answer == rig.expected
        await step.call
    print(f"the step ran for {max(state.sample_age_s for _, state in records):.1f} s")
    if not outlasted:
        pytest.skip("no step of this engine outlasts its lease; shorten the lease")


async def test_the_prefill_engine_is_killed_between_the_legs(rig):
    group = int(variable("REAL_PREFILL_PROCESS_GROUP"))
    answer, hold = await rig.held_request(stream=True)
    os.killpg(group, signal.SIGKILL)
    await until(lambda: next(iter(rig.router.service.fleet)).health.status == "down")
    hold.gate.set()
    assert await answer == rig.expected
    assert await ask(rig.router.url, rig.model) == rig.expected

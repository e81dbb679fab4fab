"""A client that leaves stops the engines' work, and leaves nothing booked, pinned or open."""

import asyncio
import random

import psutil
import pytest

from router.simulation.server import expected_text
from tests.support.engines import HoldReply
from tests.support.router import completion, pair, pools, raw_client, text_of, until

COMPLETIONS = "/v1/completions"
both_modes = pytest.mark.parametrize("stream", [False, True])


@both_modes
async def test_during_prefill(stream):
    async with pair() as (router, prefill, decode):
        prefill.freeze()
        async with raw_client(router, completion("word " * 40_000, stream=stream)):
            await until(lambda: prefill.open_requests)
        await until(lambda: not prefill.open_requests, 10)
        await router.settled()
        assert not decode.generations


@both_modes
async def test_during_decode(stream):
    async with pair({"speed": 1}) as (router, _, decode):
        async with raw_client(router, completion(max_tokens=100_000, stream=stream)):
            await until(lambda: decode.counters.generated_tokens > 3)
        await until(lambda: decode.counters.aborted and not decode.used_blocks, 10)
        await router.settled()


async def test_just_as_the_prefill_engine_answers():
    async with pair() as (router, prefill, decode):
        prefill.script(HoldReply(gate := asyncio.Event()))
        async with raw_client(router, completion("word " * 200)):
            await until(lambda: prefill.pinned_blocks)
        await until(lambda: not router.service.journeys)
        gate.set()
        await until(lambda: not prefill.pinned_blocks, 20)
        assert (prefill.counters.expired_leases, decode.counters.transfers) == (0, 0)


async def test_while_the_decode_leg_waits_for_a_step_to_end():
    async with pair() as (router, prefill, decode):
        decode.freeze()
        async with raw_client(router, completion("word " * 200, stream=True)):
            await until(lambda: decode.open_requests)
        await until(lambda: not decode.open_requests)
        decode.thaw()
        await until(lambda: not prefill.pinned_blocks, 20)
        assert (prefill.counters.expired_leases, decode.counters.wrong_reads) == (0, 0)


async def test_while_queued():
    async with pair({"speed": 1}, max_concurrent_requests=1) as (router, prefill, _):
        admission = router.service.context.admission
        async with raw_client(router, completion(max_tokens=100_000)):
            await until(lambda: prefill.generations)
            async with raw_client(router, completion()):
                await until(lambda: admission.queued)
            await until(lambda: not admission.queued)
        await router.settled()
        assert len(prefill.generations) == 1


async def test_500_in_assorted_phases_leave_every_counter_and_socket_at_rest(tmp_path, caplog):
    dice, uri = random.Random(1), tmp_path.as_uri()
    async with pools(2, 2, {"state_uri": uri}, engine_state_uri=uri) as (router, prefills, decodes):

        async def caller():
            for _ in range(25):
                body = completion(f"{dice.random()} " * 50, max_tokens=300, stream=dice.random() < 0.5)
                async with raw_client(router, body):
                    await asyncio.sleep(dice.random() ** 2 / 5)

        await asyncio.gather(*[caller() for _ in range(20)])
        assert text_of(await router.http.post(COMPLETIONS, json=completion())) == expected_text(completion())
        await router.settled()
        engines, now = [*prefills, *decodes], asyncio.get_running_loop().time
        await until(lambda: not any(engine.used_blocks or engine.open_requests for engine in engines), 20)
        await until(lambda: not any(member.load(now()).requests for member in router.service.fleet))
        assert not any(engine.counters.wrong_reads for engine in engines)

        ports = {router.port, *[engine.port for engine in engines]}
        sockets = psutil.Process().net_connections
        await until(lambda: sum(bool(each.raddr) and each.raddr.port in ports for each in sockets()) <= 5)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]

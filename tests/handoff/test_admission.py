"""Requests wait before their prefill, in a bounded queue."""

import asyncio
import math
import time
from contextlib import asynccontextmanager
from unittest.mock import Mock

from router.handoff.admission import Admission, QueueLimits, Ticket
from router.handoff.request import Request
from router.handoff.routes import ROUTES
from tests.support.placing import Table, prompt
from tests.support.router import completion, pair, raw_client, text_of, until

COMPLETIONS = "/v1/completions"
ENDLESS = completion(max_tokens=100_000, stream=True)


async def enqueue(router, body, **options):
    admission = router.service.context.admission
    before = admission.queued
    asking = asyncio.ensure_future(router.http.post(COMPLETIONS, json=body, **options))
    await until(lambda: admission.queued > before)
    return asking


async def test_the_most_urgent_goes_first_and_equals_keep_their_order():
    async with pair({"speed": 1}, max_concurrent_requests=1) as (router, prefill, decode):
        async with raw_client(router, ENDLESS):
            await until(lambda: decode.generations)
            waiting = [
                await enqueue(router, completion("last", priority=5)),
                await enqueue(router, completion("second")),
                await enqueue(router, completion("third")),
                await enqueue(router, completion("first"), headers={"x-vllm-priority": "-1"}),
            ]
        assert all(map(text_of, await asyncio.gather(*waiting)))
        assert [leg.json["prompt"] for leg in prefill.generations[1:]] == ["first", "second", "third", "last"]


async def test_a_full_queue_turns_away_the_least_urgent():
    async with pair({"speed": 1}, max_concurrent_requests=1, queue_size=1) as (router, _, decode):
        async with raw_client(router, ENDLESS):
            await until(lambda: decode.generations)
            ordinary = await enqueue(router, completion())
            refused = await router.http.post(COMPLETIONS, json=completion())
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            urgent = asyncio.ensure_future(router.http.post(COMPLETIONS, json=completion(priority=-1)))
            assert (await ordinary).status_code == 429
        assert text_of(await urgent)


async def test_a_request_that_waits_too_long_is_told_to_come_back():
    settings = {"max_concurrent_requests": 1, "queue_timeout_secs": 0.2}
    async with pair({"speed": 1}, **settings) as (router, prefill, _), raw_client(router, ENDLESS):
        await until(lambda: prefill.generations)
        reply = await router.http.post(COMPLETIONS, json=completion())
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "queue_timeout")
        assert reply.headers["retry-after"] == "1"


async def test_no_prefill_starts_until_a_decode_engine_has_room(tmp_path):
    engines = {"speed": 1, "kv_tokens": 16_000, "state_uri": tmp_path.as_uri()}
    async with pair(engines, engine_state_uri=tmp_path.as_uri()) as (router, prefill, decode):
        filling = completion("abc " * 12_000, max_tokens=3900, stream=True)
        async with router.http.stream("POST", decode.url + COMPLETIONS, json=filling):
            await until(lambda: (report := router.member(decode).report) and report.state.gpu_kv_used_frac > 0.7)
            asking = await enqueue(router, completion("xyz " * 6000))
            assert not prefill.generations
        assert text_of(await asking)
        assert decode.counters.preemptions == 0


@asynccontextmanager
async def waiting(table, lengths, **limits):
    """Yields an admission queue with no sockets, and the tasks of requests with prompts of these lengths."""
    table.fleet.feed.stale_after_s = math.inf
    admission = Admission(table.placer, QueueLimits(**limits))
    requests = [Request(ROUTES[COMPLETIONS], {}, b"", b"", prompt(each), COMPLETIONS) for each in enumerate(lengths)]
    tasks = [asyncio.create_task(admission.admit(Ticket(request, time.monotonic()))) for request in requests]
    await asyncio.sleep(0)
    yield admission, tasks
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_long_queue_is_not_planned_from_end_to_end_at_every_event():
    table = Table("p1 d1")
    table.report("d1", running=3, kv=0.99, capacity=400_000)
    table.placer.place = place = Mock(wraps=table.placer.place)
    async with waiting(table, [100_000] * 100) as (admission, tasks):
        assert admission.queued == 100 and place.call_count < 1000
        place.reset_mock()
        admission.wake(time.monotonic())
        assert place.call_count < 10
        admission.wake(time.monotonic() + 61)
        assert {error.code for error in await asyncio.gather(*tasks, return_exceptions=True)} == {"queue_timeout"}


async def test_a_newcomer_that_fits_passes_a_long_queue():
    table = Table("p1 d1")
    table.report("d1", running=3, kv=0.99, capacity=400_000)
    async with waiting(table, [100_000] * 100) as (admission, _):
        small = Request(ROUTES[COMPLETIONS], {}, b"", b"", prompt(("small", 100)), COMPLETIONS, priority=1)
        assert await asyncio.wait_for(admission.admit(Ticket(small, time.monotonic())), 5)


async def test_one_held_prefill_too_many_lets_one_go_and_not_all():
    async with waiting(Table("p1 d1"), [100_000] * 12, size=10) as (admission, _):
        assert (admission.active, admission.queued) == (2, 10)

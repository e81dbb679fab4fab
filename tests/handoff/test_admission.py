"""Requests wait before their prefill, in a bounded queue."""

import asyncio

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
    async with pair({"speed": 1}, max_concurrent_requests=1) as (router, prefill, _):
        async with raw_client(router, ENDLESS):
            await until(lambda: prefill.generations)
            waiting = [
                await enqueue(router, completion("last", priority=5)),
                await enqueue(router, completion("second")),
                await enqueue(router, completion("third")),
                await enqueue(router, completion("first"), headers={"x-vllm-priority": "-1"}),
            ]
        assert all(map(text_of, await asyncio.gather(*waiting)))
        assert [leg.json["prompt"] for leg in prefill.generations[1:]] == ["first", "second", "third", "last"]


async def test_a_full_queue_turns_away_the_least_urgent():
    async with pair({"speed": 1}, max_concurrent_requests=1, queue_size=1) as (router, prefill, _):
        async with raw_client(router, ENDLESS):
            await until(lambda: prefill.generations)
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

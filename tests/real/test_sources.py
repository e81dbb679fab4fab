"""Two vLLM engines with no plugin, a cache of about 5,000 tokens, and KV events with replay."""

import asyncio
import secrets
import time

from router.placement.demand import Demand, Prefix
from router.sources.events.tokens import PromptTokens
from tests.real.asking import STORY
from tests.real.test_handoff import reads_from
from tests.real.watching import Prefill
from tests.support.router import routed, until

ANSWERED = "vllm:request_success_total"
CHAT = "/v1/chat/completions"


def cached_tokens(reply):
    assert reply.status_code == 200, reply.text
    return (reply.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


async def test_scraping_sees_outside_traffic(real_engines):
    busy, idle = real_engines[:2]
    body = {"model": await busy.model(), "prompt": STORY, "max_tokens": 1}
    async with routed(worker_urls=[busy, idle], scrape_interval_secs=0.1, policy="lexicographic") as router:
        member = next(iter(router.service.fleet))
        await until(lambda: reads_from(router, "scrape"))
        long_answer = body | {"max_tokens": 2000, "ignore_eos": True}
        outside = [asyncio.create_task(busy.call("/v1/completions", long_answer)) for _ in range(3)]
        await until(lambda: member.load(time.monotonic()).running == 3)
        assert 0 < member.load(time.monotonic()).kv_used_frac < 1
        assert member.capacity_tokens > 1000
        answered = await idle.metric(ANSWERED)
        for n in range(4):
            assert (await router.http.post("/v1/completions", json=body | {"prompt": f"{n}"})).status_code == 200
        await until(lambda: idle.reaches(ANSWERED, answered + 4))
        for call in outside:
            call.cancel()
        await until(lambda: member.load(time.monotonic()).requests == 0)
        assert router.service.sources.counts.malformed.total() == 0


async def test_kv_events_predict_the_engines_own_hits(real_engines):
    """Everything is cached by requests sent straight to the second engine, so only its events can tell the router."""
    engines = real_engines[:2]
    holder, model = engines[1], await engines[1].model()

    def conversation(**fields):
        messages = [{"role": "user", "content": secrets.token_hex(40) + STORY * 8}]
        return {"model": model, "messages": messages, "max_tokens": 1, **fields}

    replayed, live = conversation(), conversation(cache_salt=secrets.token_hex(16))
    await holder.call(CHAT, replayed)
    async with routed(worker_urls=engines, prefix_index="exact", tokenize_timeout_secs=30) as router:
        placer, counts, member = router.service.placer, router.service.sources.counts, list(router.service.fleet)[1]
        plans = []
        placer.before_booking.append(lambda offer, plan: plans.append(plan))

        async def held(body):
            ids = (await holder.call("/tokenize", body)).json()["tokens"]
            demand = Demand(len(ids), Prefix(), model=model, token_ids=PromptTokens(ids, body.get("cache_salt")))
            return placer.exact.match(demand, [member]).get(member)

        await until(lambda: len(placer.exact.followed(model)) == 2)
        await holder.call(CHAT, live)
        for body in (replayed, live):
            await until(lambda body=body: held(body))
            reply = await router.http.post(CHAT, json=body)
            assert plans[-1].decode.engine is member
            assert plans[-1].decode.cached_tokens == cached_tokens(reply) > 400

        for _ in range(10):
            await Prefill(holder, model, 1000).call

        async def evicted():
            return await held(replayed) == await held(live) == {}

        await until(evicted)
        assert cached_tokens(await holder.call(CHAT, replayed)) == 0
        assert counts.batches["replay"] > 0 < counts.batches["live"]
        assert counts.malformed.total() == counts.forgotten.total() == 0

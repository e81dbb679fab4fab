"""Requests through a router with the exact index: where their token ids come from, and where they go."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from router.simulation.server import text
from tests.sources.events import Publisher, removed, stored
from tests.support.engines import Hang, ScriptedEngine, Status, running
from tests.support.router import chat, completion, routed, until

TEXT = "All happy families are alike. " * 100
IDS = list(text.to_ids(text.encode(TEXT)))
CHAT_IDS = list(text.to_ids(text.render_chat([{"role": "user", "content": TEXT}], None, None)))


@asynccontextmanager
async def fleet(**settings):
    """Yields the router, two engines, and the second one's publisher."""
    async with running(ScriptedEngine(), ScriptedEngine(), Publisher(), Publisher()) as (*engines, first, second):
        for engine, publisher in zip(engines, (first, second), strict=True):
            engine.routes.table["GET", "/kv_event_sources"] = lambda _, publisher=publisher: {"0": publisher.config()}
            await publisher.send(stored([9] * 4))
        settings = {"prefix_index": "exact", "policy": "lexicographic", "tokenize_timeout_secs": 30, **settings}
        async with routed(worker_urls=engines, **settings) as router:
            await until(lambda: len(router.service.placer.exact.followed("sim")) == 2)
            await second.subscribed()
            yield router, engines, second


async def publish(router, publisher, *events):
    batches = router.service.sources.counts.batches
    before = batches.total()
    await publisher.send(*events)
    await until(lambda: batches.total() > before)


async def send(router, body):
    """Returns the candidates that it was offered."""
    offers, placer = [], router.service.placer
    placer.before_booking.append(lambda offer, plan: offers.append(offer))
    reply = await router.http.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    return offers[0].local


def cached(candidates):
    return [candidate.cached_tokens for candidate in candidates]


def tokenized(engines):
    return [request for engine in engines for request in engine.requests if request.path == "/tokenize"]


@pytest.mark.parametrize(
    ("body", "ids", "calls"),
    [(completion(TEXT), IDS, 1), (chat(TEXT), CHAT_IDS, 1), (completion(IDS), IDS, 0)],
    ids=["text", "chat", "ids"],
)
async def test_a_request_goes_to_a_cache_that_the_router_did_not_fill(body, ids, calls):
    async with fleet() as (router, engines, publisher):
        await publish(router, publisher, stored(ids[:400]))
        candidates = await send(router, body)
        assert [(c.cached_tokens, c.uncached_tokens) for c in candidates] == [(0, len(ids)), (400, len(ids) - 400)]
        assert (len(engines[1].generations), len(tokenized(engines))) == (1, calls)
        assert engines[1].generations[0].json == body
        assert cached(await send(router, body | {"cache_salt": "mine"})) == [0, 0]
        await publish(router, publisher, removed(ids[:400]))
        assert cached(await send(router, body)) == [0, 0]


async def test_a_prefill_in_progress_counts_before_its_events():
    async with fleet() as (router, engines, _):
        for engine in engines:
            engine.freeze()
        first = asyncio.create_task(send(router, completion(IDS, stream=True)))
        await until(lambda: any(engine.generations for engine in engines))
        second = asyncio.create_task(send(router, completion([*IDS[:402], 5, 5, 5], stream=True)))
        await until(lambda: sum(len(engine.generations) for engine in engines) == 2)
        for engine in engines:
            engine.thaw()
        assert (sorted(cached(await first)), sorted(cached(await second))) == ([0, 0], [0, 400])


@pytest.mark.parametrize(
    ("fault", "result"), [(Hang(), "late"), (Status(404), "failed"), (Status(200, b"{"), "failed")]
)
async def test_without_token_ids_the_estimate_serves_and_the_engine_gets_a_rest(fault, result, monkeypatch):
    monkeypatch.setattr("router.sources.events.tokenizer._PAUSE_S", 600)
    async with fleet(tokenize_timeout_secs=0.05 if result == "late" else 30) as (router, engines, _):
        for engine in engines:
            engine.script(fault, path="/tokenize", times=10)
        hits = [max(cached(await send(router, completion(TEXT)))) for _ in range(4)]
        assert hits[0] == 0
        assert min(hits[1:]) > 500
        assert router.service.sources.counts.tokenized == {result: 2, "skipped": 2}


@pytest.mark.parametrize(
    "body",
    [
        completion("short"),
        completion([TEXT, TEXT]),
        completion(TEXT, user="x" * 2**20),
        chat(TEXT, reasoning_effort="low"),
        chat([{"type": "text", "text": TEXT}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]),
    ],
    ids=["short", "batch", "huge", "template", "image"],
)
async def test_some_prompts_are_never_sent_for_tokenizing(body):
    async with fleet() as (router, engines, _):
        await send(router, body)
        assert not tokenized(engines)


@pytest.mark.parametrize("body", [completion([2**70] * 9), completion([1, -1]), completion(TEXT, cache_salt=[1])])
async def test_bad_input_is_left_for_the_engine_to_refuse(body):
    async with fleet() as (router, engines, _):
        for engine in engines:
            engine.script(Status(400))
        assert (await router.http.post("/v1/completions", json=body)).status_code == 400

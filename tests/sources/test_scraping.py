import asyncio
import threading
import time

import pytest

from router.errors import UsageError
from router.service import Service
from router.settings import Settings
from router.sources.scrapes.vllm import VllmMetrics
from tests.sources.test_endpoints import ITERATION, LOAD, PAGE, gauges
from tests.support.engines import ScriptedEngine, Status, running
from tests.support.router import completion, routed, until

OFTEN = {"scrape_interval_secs": 0.02}


def load(router, engine):
    return router.member(engine).load(time.monotonic())


def scrapes_of(engine):
    return sum(request.path == "/metrics" for request in engine.requests)


def serve_page(engine, page):
    engine.routes.table["GET", "/metrics"] = lambda exchange: exchange.respond(200, page, "text/plain")


async def test_load_that_the_router_did_not_send_moves_its_choices():
    async with (
        running(ScriptedEngine(), ScriptedEngine()) as (busy, idle),
        routed(worker_urls=[busy, idle], policy="lexicographic", **OFTEN) as router,
    ):
        serve_page(busy, gauges(0, 30, 5, 0.95))
        await until(lambda: load(router, busy).running == 30 and load(router, idle).source == "scrape")
        for n in range(4):
            assert (await router.http.post("/v1/completions", json=completion(f"{n}"))).status_code == 200
        assert (len(busy.generations), len(idle.generations)) == (0, 4)
        await until(lambda: load(router, idle).requests == 0)


async def test_a_scrape_never_clears_a_stall(tmp_path):
    settings = {"engine_state_uri": str(tmp_path), "engine_state_stale_secs": 0.5, **OFTEN}
    async with ScriptedEngine(state_uri=str(tmp_path)) as engine, routed(worker_urls=[engine], **settings) as router:
        await engine.long_step(20_000)
        await until(lambda: load(router, engine).max_prefill_remaining == 20_000)
        await engine.stop_publishing()
        await until(lambda: load(router, engine).source == "scrape")
        assert router.member(engine).scraped.state.num_running == 0
        assert load(router, engine).max_prefill_remaining == 20_000


async def test_an_engine_whose_feed_is_fresh_is_left_alone(tmp_path):
    settings = {"engine_state_uri": str(tmp_path), "engine_state_stale_secs": 60, **OFTEN}
    async with (
        running(ScriptedEngine(state_uri=str(tmp_path)), ScriptedEngine()) as (fed, other),
        routed(worker_urls=[fed, other], **settings) as router,
    ):
        await until(lambda: load(router, fed).source == "feed")
        before = scrapes_of(fed), scrapes_of(other)
        await until(lambda: scrapes_of(other) > before[1] + 10)
        assert scrapes_of(fed) <= before[0] + 2  # one on its way, and the one that detects its connector


async def test_each_kind_of_endpoint_is_found():
    async with running(ScriptedEngine(), ScriptedEngine()) as (sglang, trtllm):
        del sglang.routes.table["GET", "/metrics"]
        sglang.routes.table["GET", "/v1/loads"] = lambda _: {"loads": [LOAD, LOAD | {"dp_rank": 1}]}
        reuse = {"kvCacheIterationStatsByLifecycle": {"0": {"iterReusedBlocks": 1, "iterConnectorReusedBlocks": 1}}}
        trtllm.routes.table["GET", "/metrics"] = lambda _: [ITERATION | reuse, "junk"]
        async with routed(worker_urls=[sglang, trtllm], **OFTEN) as router:
            await until(lambda: (load(router, sglang).running, load(router, trtllm).running) == (6, 4))
            counts = router.service.sources.counts
            assert counts.prompt_blocks["connector"] == counts.malformed["scrape"] > 0


async def test_ranks_that_are_targets_get_their_own_load():
    async with ScriptedEngine(data_parallel_size=2) as engine:
        serve_page(engine, gauges(0, 1, 0, 0) + gauges(1, 9, 0, 0))
        async with routed(worker_urls=[engine], data_parallel_size=2, **OFTEN) as router:
            await until(lambda: [rank.load(time.monotonic()).running for rank in router.service.fleet] == [1, 9])


async def test_failures_leave_the_ledger_and_heal(caplog, monkeypatch):
    monkeypatch.setattr("router.sources.scrapes.scraper.SEARCH_PAUSE_S", 0.01)
    async with (
        ScriptedEngine() as engine,
        routed(worker_urls=[engine], engine_state_stale_secs=0.2, **OFTEN) as router,
    ):
        for status in (500, 404):
            engine.script(Status(status), path="/metrics", times=10_000)
            failed = router.service.sources.counts.scrapes["failed"]
            await until(lambda failed=failed: router.service.sources.counts.scrapes["failed"] > failed + 3)
            await until(lambda: load(router, engine).source == "ledger")
            engine.clear_script()
            await until(lambda: load(router, engine).source == "scrape")
    assert caplog.text.count("no load endpoint") == 1


async def test_a_large_page_is_read_off_the_loop(monkeypatch):
    threads, read = set(), VllmMetrics.read
    monkeypatch.setattr(VllmMetrics, "read", lambda *call: threads.add(threading.current_thread()) or read(*call))
    async with ScriptedEngine() as engine:
        serve_page(engine, b'vllm:a_bucket{le="1"} 1\n' * 100_000 + PAGE)
        async with routed(worker_urls=[engine], **OFTEN) as router:
            await until(lambda: router.member(engine).capacity_tokens == 271 * 32)
    assert threading.main_thread() not in threads


async def test_a_removed_engine_is_no_longer_scraped():
    async with (
        running(ScriptedEngine(), ScriptedEngine()) as (gone, kept),
        routed(worker_urls=[gone, kept], **OFTEN) as router,
    ):
        await until(lambda: load(router, gone).source == "scrape")
        router.service.fleet.remove(router.member(gone))

        async def only_one_is_scraped():
            before = scrapes_of(gone), scrapes_of(kept)
            await asyncio.sleep(0.2)
            return scrapes_of(gone) == before[0] and scrapes_of(kept) > before[1] + 2

        await until(only_one_is_scraped)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"scrape_interval_secs": 5}, "--engine-state-stale-secs"),
        ({"kv_events_port": 5557}, "--prefix-index exact"),
        ({"prefix_index": "exact", "kv_events_replay_port": 5657}, "needs --kv-events-port"),
    ],
)
def test_settings_that_could_not_work_are_refused(settings, named):
    with pytest.raises(UsageError, match=named):
        Service(Settings(worker_urls=["127.0.0.1:1"], **settings))

"""Health, from probes, live traffic and the feed together."""

import asyncio

import pytest

from tests.support.engines import Delay, ScriptedEngine, Status, running
from tests.support.router import completion, pair, pools, raw_client, routed, text_of, until

COMPLETIONS = "/v1/completions"
QUICK = {"health_check_interval_secs": 0.05, "health_check_timeout_secs": 0.1}


async def is_ready(router):
    return (await router.http.get("/readiness")).status_code == 200


async def test_it_is_live_at_once_and_ready_only_with_a_whole_path():
    async with running(ScriptedEngine(role="prefill"), ScriptedEngine(role="decode")) as (prefill, decode):
        await prefill.stop()
        await decode.stop()
        async with routed(prefill=[prefill], decode=[decode]) as router:
            assert (await router.http.get("/health")).status_code == 200
            assert (await router.http.post(COMPLETIONS, json=completion())).status_code == 503
            await decode.start()
            await until(lambda: router.member(decode).health.status == "up")
            assert (await router.http.get("/readiness")).json()["reason"] == "no prefill engine is up"
            await prefill.start()
            await until(lambda: is_ready(router))
            assert text_of(await router.http.post(COMPLETIONS, json=completion()))
            assert decode.counters.transfers == 1


async def test_slow_probes_alone_never_empty_a_pool():
    async with pair(**QUICK) as (router, prefill, decode):
        for engine in (prefill, decode):
            engine.script(Delay(12), path="/health", times=1000)
        await until(lambda: router.member(decode).health.status == "suspect")
        assert await is_ready(router)
        assert text_of(await router.http.post(COMPLETIONS, json=completion(max_tokens=500, stream=True)))
        assert decode.counters.transfers == 1


async def test_an_engine_that_says_it_is_unhealthy_gets_nothing_until_it_recovers():
    async with pools(1, 2, **QUICK) as (router, _, (sick, well)):
        sick.script(Status(503), path="/health", times=10_000)
        await until(lambda: router.member(sick).health.status == "down")
        for number in range(6):
            assert text_of(await router.http.post(COMPLETIONS, json=completion(str(number))))
        assert (len(sick.generations), len(well.generations)) == (0, 6)
        sick.clear_script()
        await until(lambda: router.member(sick).health.status == "up")


@pytest.mark.parametrize(("status", "stays_up"), [(400, True), (429, True), (503, True), (500, False)])
async def test_only_real_failures_count_against_an_engine(status, stays_up):
    async with pair(retries=0, health_check_interval_secs=60) as (router, prefill, _):
        prefill.script(Status(status), times=4)
        for _ in range(4):
            assert (await router.http.post(COMPLETIONS, json=completion())).status_code == status
        assert (router.member(prefill).health.status == "up") == stays_up


async def test_a_hung_engine_is_ejected_and_its_request_moves_but_an_idle_one_stays(tmp_path):
    uri = tmp_path.as_uri()
    async with pools(1, 2, {"state_uri": uri}, engine_state_uri=uri, hung_after_secs=1) as (router, _, (hung, idle)):
        await hung.long_step(100)
        await until(lambda: router.member(hung).health.hung)
        assert router.member(idle).health.status == "up"
        assert text_of(await router.http.post(COMPLETIONS, json=completion()))
        assert idle.counters.transfers == 1
        hung.thaw()
        await until(lambda: router.member(hung).health.status == "up")


@pytest.mark.parametrize("with_feed", [False, True])
async def test_a_restarted_engine_loses_its_cache_and_its_identity(with_feed, tmp_path):
    uri, body = tmp_path.as_uri() if with_feed else None, completion("word " * 2000)
    async with pair({"state_uri": uri}, engine_state_uri=uri, health_check_interval_secs=60) as (router, prefill, _):
        cached = []
        router.service.placer.before_booking.append(lambda _, plan: cached.append(plan.prefill.cached_tokens))
        for _ in range(2):
            assert text_of(await router.http.post(COMPLETIONS, json=body))
        member = router.member(prefill)
        await until(lambda: member.report or not with_feed)
        identity = member.identity
        await prefill.restart()
        if with_feed:
            await until(lambda: member.report.state.boot_id == prefill.state().boot_id)
        else:
            assert text_of(await router.http.post(COMPLETIONS, json=completion("another")))
        assert text_of(await router.http.post(COMPLETIONS, json=body))
        assert cached[1] > 0 and cached[-1] == 0
        assert member.identity not in (identity, None)


async def test_an_engine_that_returns_is_eased_back_in():
    engines = [ScriptedEngine(), ScriptedEngine()]
    async with running(*engines) as (back, steady), routed(worker_urls=engines, **QUICK) as router:
        await back.stop()
        await until(lambda: router.member(back).health.status == "down")
        await back.start()
        await until(lambda: router.member(back).health.status == "up")
        back.freeze()
        steady.freeze()

        async def ask(number):
            async with raw_client(router, completion(str(number))):
                await until(lambda: len(back.generations + steady.generations) == 20)

        await asyncio.gather(*map(ask, range(20)))
        assert len(back.generations) == 2

"""What /metrics says after requests that go well, and badly."""

import asyncio
import subprocess
import time

from router.fleet.spec import parse_spec
from router.placement.offer import Plan, Policy
from tests.support.engines import Hang, NoHandOff, ScriptedEngine, SilentAfter, Status, running
from tests.support.metrics import scraped
from tests.support.programs import require
from tests.support.router import completion, pair, pools, routed, until

PATH = "/v1/completions"


async def ask(router, *words, **fields):
    return await router.http.post(PATH, json=completion(*words, **fields))


async def when(router, condition):
    async def check():
        seen = await scraped(router.http)
        return condition(seen) and seen

    return await until(check)


async def test_a_handed_over_stream_is_counted_once_in_every_family():
    async with pair() as (router, prefill, decode):
        await ask(router, stream=True)
        for _ in range(2):
            seen = await scraped(router.http)
            assert seen.by("outcome", "requests_total", route=PATH) == {"ok": 1}
            assert seen.by("plan", "plans_total") == {"handoff": 1}
            for leg, engine in (("prefill", prefill), ("decode", decode)):
                assert seen.by("engine", "target_choices_total", leg=leg) == {router.member(engine).name: 1}
            for part in ("queue", "prefill", "handoff_age", "handoff", "first_token", "inter_token", "request"):
                assert seen.total(f"{part}_seconds_count") == seen.total(f"{part}_seconds_bucket", le="+Inf") == 1
            assert seen.total("first_token_prediction_ratio_count") == 1
            assert seen.total("engine_open_bookings") == seen.total("retries_total") == 0
        parts = sum(seen.total(f"{part}_seconds_sum") for part in ("queue", "prefill", "handoff"))
        assert 0 < parts <= seen.total("first_token_seconds_sum") <= seen.total("request_seconds_sum")


async def test_a_stream_shows_before_it_ends():
    async with pair() as (router, _, decode):
        decode.script(SilentAfter(events=1))
        async with router.http.stream("POST", PATH, json=completion(stream=True)):
            seen = await scraped(router.http)
            assert seen.total("first_token_seconds_count") == seen.total("active_requests") == 1
            assert seen.by("engine", "engine_open_bookings") == {router.member(decode).name: 1}
        seen = await when(router, lambda seen: seen.total("requests_total", outcome="hung_up"))
        assert seen.total("first_token_seconds_count") == 1
        assert seen.total("target_choices_total") == 2


async def test_a_missing_handoff_is_a_retry_and_a_fallback():
    async with pair() as (router, prefill, _):
        assert len((await scraped(router.http)).samples("missing_handoffs_total")) == 1
        prefill.script(NoHandOff())
        assert (await ask(router)).status_code == 200
        seen = await scraped(router.http)
        assert seen.by("engine", "missing_handoffs_total") == {router.member(prefill).name: 1}
        assert seen.by("cause", "retries_total") == {"no_handoff": 1}
        assert seen.total("fallbacks_total") == 1
        assert seen.by("leg", "target_choices_total") == {"prefill": 1, "local": 1}


async def test_failures_and_unclaimed_blocks_name_their_engine():
    async with pair(retries=0) as (router, prefill, decode):
        decode.script(Status(500), Status(400))
        assert [(await ask(router)).status_code for _ in range(2)] == [500, 400]
        await router.settled()
        seen = await scraped(router.http)
        assert seen.by("engine", "leg_failures_total", cause="error") == {router.member(decode).name: 1}
        assert seen.by("engine", "unclaimed_handoffs_total") == {router.member(prefill).name: 2}
        assert seen.by("outcome", "requests_total") == {"failed": 1, "client_error": 1}


async def test_the_queue_and_its_refusals_show():
    async with pair(max_concurrent_requests=1, queue_size=1) as (router, prefill, _):
        prefill.script(Hang())
        waiting = [asyncio.create_task(ask(router)) for _ in range(2)]
        await when(router, lambda seen: seen.total("queued_requests") == 1)
        assert (await ask(router)).status_code == 429
        assert (await scraped(router.http)).by("code", "errors_total") == {"queue_full": 1}
        for task in waiting:
            task.cancel()


async def test_a_stalled_engine_shows_its_signals_and_is_counted_as_passed_over(tmp_path):
    uri = tmp_path.as_uri()
    async with pools(1, 2, {"state_uri": uri}, engine_state_uri=uri) as (router, _, (stalled, clear)):
        await stalled.long_step(20_000)
        name = router.member(stalled).name
        seen = await when(
            router,
            lambda seen: (
                seen.total("engine_max_prefill_remaining_tokens", engine=name) >= 16_000
                and seen.by("source", "engine_state_source") == {"feed": 3}
            ),
        )
        assert seen.total("engine_shadow_max_prefill_remaining_tokens", engine=name) == 0
        assert seen.total("engine_running_requests", engine=name) == 1
        await ask(router)
        seen = await scraped(router.http)
        assert seen.by("engine", "engines_passed_over_total", reason="stalled") == {name: 1}
        chosen = seen.by("engine", "target_choices_total", leg="decode", reason="avoided_stall", source="feed")
        assert chosen == {router.member(clear).name: 1}


async def test_a_dead_engine_is_passed_over_and_its_labels_go_with_it():
    async with pair() as (router, *_):
        async with ScriptedEngine() as gone:
            url = gone.url
        dead = router.service.fleet.add(parse_spec(f"dead={url}", "decode"))
        await until(lambda: dead.health.status == "down")
        await ask(router)
        await ask(router)
        seen = await when(router, lambda seen: seen.total("engines_passed_over_total", reason="unhealthy") == 2)
        assert seen.total("engines", role="decode", status="down") == 1
        assert 'engine="dead"' in seen.text
        router.service.fleet.remove(dead)
        assert 'engine="dead"' not in (await scraped(router.http)).text


class Chatty(Policy):
    def pick(self, demand, candidates, leg):
        return candidates[0]

    def plan(self, offer):
        return Plan(offer.local[0], offer.local[0], f"because {offer.now}")


async def test_labels_are_bounded_whatever_clients_and_policies_say():
    async with running(ScriptedEngine()) as engines, routed(worker_urls=engines) as router:
        router.service.placer.policy = Chatty(router.service.placer.rules)
        for number in range(70):
            await router.http.post(PATH, json=completion(max_tokens=1), headers={"x-request-id": f"mine-{number}"})
        await ask(router, model="mine")
        await router.http.get("/v1/responses/mine")
        seen = await scraped(router.http)
        assert seen.by("reason", "target_choices_total")["other"] == 6
        assert "mine" not in seen.text


async def test_a_blocked_loop_shows_as_lag():
    async with pair() as (router, *_):
        time.sleep(0.4)
        await when(router, lambda seen: seen.total("event_loop_lag_seconds_sum") > 0.25)


async def test_promtool_accepts_the_text_with_odd_engine_names():
    name = 'a"b\\c{é}'
    async with running(ScriptedEngine()) as (engine,), routed(engine=[f"{name}={engine.url}"]) as router:
        await ask(router, stream=True)
        seen = await scraped(router.http)
    assert seen.by("engine", "target_choices_total") == {name: 1}
    lint = subprocess.run([require("promtool"), "check", "metrics"], input=seen.text, text=True, capture_output=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr

"""Compare mode reports what live state would change, and changes nothing."""

import asyncio
import random

import pytest

from engine_state.record import EngineState
from router.placement.demand import Demand, Prefix
from router.placement.policies.simple import RoundRobin
from router.service import Service
from router.settings import Settings
from tests.support.metrics import scraped
from tests.support.router import completion, pair, until


def service_for(tmp_path, mode="compare", **settings):
    engines = {"prefill": ["p=p:1"], "decode": ["a=a:1", "b=b:1"]}
    return Service(Settings(**engines, engine_state_uri=tmp_path.as_uri(), engine_state_mode=mode, **settings))


def report(service, name, running=0, kv=0.0, stall=0):
    service.fleet.receive([(name, EngineState(0.0, running, 0, kv, stall))], 0.0)


def test_placement_learns_nothing_of_an_engines_caches(tmp_path):
    service = service_for(tmp_path)
    service.fleet.receive([("a", EngineState(0.0, 0, 0, 0.0, 0, block_size=16, gpu_blocks_total=10))], 0.0)
    engine = service.fleet.get("a")
    assert (engine.reported_capacity_tokens, engine.capacity_tokens, engine.described) == (160, None, None)


def place(service, *, finish=True):
    placement = service.placer.place(Demand(100, Prefix()), 0.0)
    if finish:
        service.placer.finish(placement, 0.0)
    return placement.decode.engine.name


def verdicts(service):
    return {verdict: n for (verdict,), n in service.telemetry.metrics.comparisons.values.items() if n}


@pytest.mark.parametrize("policy", ["cost", "lexicographic"])
@pytest.mark.parametrize(
    ("trouble", "verdict"), [({"stall": 30_000}, "stall"), ({"kv": 0.95}, "kv_wall"), ({"running": 40}, "load")]
)
def test_each_choice_of_a_troubled_engine_is_a_disagreement(tmp_path, policy, trouble, verdict):
    service = service_for(tmp_path, policy=policy)
    report(service, "a", **trouble)
    report(service, "b")
    mistakes = [place(service) for _ in range(60)].count("a")
    assert 0 < mistakes < 60
    assert verdicts(service) == {verdict: mistakes, "same": 60 - mistakes}


def test_ties_and_missing_state_are_no_disagreement(tmp_path):
    service = service_for(tmp_path)
    place(service)
    assert verdicts(service) == {"no_state": 1}
    for name in "pab":
        report(service, name)
    for _ in range(60):
        place(service)
    assert verdicts(service).keys() == {"no_state", "same", "tie"}


@pytest.mark.parametrize("policy", ["lexicographic", "round_robin", "least_requests"])
def test_it_routes_exactly_as_with_no_live_state(tmp_path, policy):
    comparing, blind = (service_for(tmp_path, mode, policy=policy) for mode in ("compare", "off"))
    draw = random.Random(0)
    for _ in range(200):
        report(comparing, draw.choice("ab"), draw.randrange(50), draw.random(), draw.choice([0, 30_000]))
        finish = draw.random() < 0.7
        assert place(comparing, finish=finish) == place(blind, finish=finish)


class FailsOnLiveState(RoundRobin):
    def pick(self, demand, candidates, leg):
        assert all(c.load.source == "ledger" for c in candidates)
        return super().pick(demand, candidates, leg)


def test_a_ranking_that_raises_fails_no_request(tmp_path):
    service = service_for(tmp_path, policy=f"{__name__}:FailsOnLiveState")
    report(service, "a")
    assert [place(service), place(service)] == ["a", "b"]
    assert verdicts(service) == {"error": 2}


def test_a_reloaded_policy_is_the_one_compared(tmp_path):
    service = service_for(tmp_path)
    service.reconfigure(service.settings.model_copy(update={"policy": "round_robin"}))
    report(service, "a", stall=30_000)
    assert [place(service), place(service)] == ["a", "b"]
    assert verdicts(service) == {"same": 2}


async def test_drift_and_the_verdict_are_served(tmp_path):
    uri = tmp_path.as_uri()
    async with pair({"state_uri": uri}, engine_state_uri=uri, engine_state_mode="compare") as (router, _, decode):
        await decode.long_step(20_000)
        await until(lambda: (last := router.member(decode).report) and last.state.max_prefill_remaining)
        asked = asyncio.create_task(
            router.http.post("/v1/completions", json=completion(), headers={"x-request-id": "r"})
        )
        await until(lambda: decode.generations)
        decode.thaw()
        assert (await asked).status_code == 200
        seen = await scraped(router.http)
        live = (await router.http.get("/decisions/r")).json()["attempts"][0]["with_live_state"]
        assert (live["verdict"], live["decode_engine"]) == ("same", router.member(decode).name)
    assert seen.by("signal", "compare_drift_total")["max_prefill_remaining_tokens"] >= 16_000
    assert seen.by("source", "target_choices_total") == {"ledger": 2}

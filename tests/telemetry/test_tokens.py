"""The account of prompt tokens, against the simulated engines' own counters."""

import pytest

from router.simulation.model import TierConfig, TierStore
from router.simulation.server import EngineConfig, EngineServer, ServerOptions, SharedStoreConnector
from tests.support.engines import ScriptedEngine, running
from tests.support.metrics import scraped
from tests.support.router import completion, pair, routed


async def converse(router, **fields):
    prompt = ""
    for turn in range(4):
        prompt += f"turn {turn} of the talk " * 200
        assert (await router.http.post("/v1/completions", json=completion(prompt, **fields))).status_code == 200
    seen = await scraped(router.http)
    assert seen.by("leg", "prompt_tokens_by_source_total") == seen.by("leg", "prompt_tokens_total")
    return seen


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefill_leg_agrees_exactly_and_a_decode_leg_closely(stream):
    async with pair() as (router, prefill, decode):
        seen = await converse(router, stream=stream)
    hits, prompts = prefill.counters.local_hit_tokens, prefill.counters.prompt_tokens
    first = seen.by("source", "prompt_tokens_by_source_total", leg="prefill", basis="reported")
    assert first == {"device_cache": hits, "computed": prompts - hits}
    second = seen.by("source", "prompt_tokens_by_source_total", leg="decode", basis="estimated")
    assert sum(second.values()) == decode.counters.prompt_tokens
    assert second["transferred"] == pytest.approx(decode.counters.transferred_tokens, abs=0.05 * prompts)
    assert second["device_cache"] % 16 == 0
    assert seen.total("cache_hit_reported_tokens_total") == hits
    assert seen.total("cache_hit_predicted_tokens_total") == pytest.approx(hits, rel=0.1)


async def test_a_stream_with_no_usage_is_counted_as_an_estimate():
    async with running(ScriptedEngine()) as engines, routed(worker_urls=engines) as router:
        seen = await converse(router, stream=True)
    assert seen.by("basis", "prompt_tokens_by_source_total", leg="local").keys() == {"estimated"}
    assert seen.total("cache_hit_reported_tokens_total") == 0


async def test_kv_from_a_shared_store_is_not_called_a_transfer():
    store = TierStore(TierConfig("shared", 10**12), 16, 100_000)
    options = ServerOptions(speed=20, connector=SharedStoreConnector)
    engines = [EngineServer(EngineConfig(role=role), options, store) for role in ("prefill", "decode")]
    async with (
        running(*engines),
        routed(prefill=engines[:1], decode=engines[1:], kv_connector="shared-store") as router,
    ):
        seen = await converse(router)
    parts, counters = seen.by("source", "prompt_tokens_by_source_total", leg="decode"), engines[1].counters
    assert "transferred" not in parts and parts["connector"] > 0
    assert parts["connector"] + parts["device_cache"] == counters.tier_hit_tokens + counters.local_hit_tokens


async def test_tokenizing_computes_no_prompt():
    async with running(ScriptedEngine()) as engines, routed(worker_urls=engines) as router:
        assert (await router.http.post("/tokenize", json={"model": "sim", "prompt": "word " * 99})).status_code == 200
        seen = await scraped(router.http)
    assert seen.by("outcome", "requests_total", route="/tokenize") == {"ok": 1}
    assert seen.total("prompt_tokens_total") == 0

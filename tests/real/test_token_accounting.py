"""The router's account of prompt tokens, against vLLM's own counters. The engines must have no other traffic."""

import random
from collections import Counter

import httpx

from tests.real.engines import variable
from tests.support.metrics import scraped
from tests.support.router import routed, until

SOURCES = {"local_compute": "computed", "local_cache_hit": "device_cache", "external_kv_transfer": "transferred"}
WORDS = ["river", "stone", "a", "window", "of", "the", "quickly", "seventeen", "and", "blue"]


async def own_account(engine):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        seen = await scraped(http, f"{engine.url}/metrics", prefix="vllm:")
    return Counter({SOURCES[name]: n for name, n in seen.by("source", "prompt_tokens_by_source_total").items()})


async def test_the_parts_add_up_and_agree_with_the_engines(real_engines):
    prefill, decode = real_engines[:2]
    model, draw = await prefill.model(), random.Random()
    before = [await own_account(engine) for engine in (prefill, decode)]
    pools = {"prefill": [f"p={prefill.url}"], "decode": [f"d={decode.url}"]}
    async with routed(**pools, engine_state_uri=variable("REAL_ENGINE_STATE_URI")) as router:
        await until(lambda: all(engine.report and engine.health.status == "up" for engine in router.service.fleet))
        for conversation in range(3):
            prompt = str(draw.random())
            for turn in range(4):
                prompt += " " + " ".join(draw.choices(WORDS, k=300))
                body = {"model": model, "prompt": prompt, "max_tokens": 3, "stream": (conversation + turn) % 2 == 0}
                assert (await router.http.post("/v1/completions", json=body, timeout=300)).status_code == 200
        seen = await scraped(router.http)

    ours = [seen.by("source", "prompt_tokens_by_source_total", engine=name) for name in "pd"]
    theirs = [await own_account(engine) - old for engine, old in zip((prefill, decode), before, strict=True)]
    print(f"router: {ours}\nengines: {theirs}\npredicted hits: {seen.total('cache_hit_predicted_tokens_total')}")
    prompt_tokens = seen.total("prompt_tokens_total", engine="p")
    assert [sum(account.values()) for account in (*ours, *theirs)] == [prompt_tokens] * 4
    assert ours[0] == theirs[0]
    assert ours[0]["device_cache"] > prompt_tokens / 3
    assert seen.by("basis", "prompt_tokens_by_source_total") == {"reported": prompt_tokens, "estimated": prompt_tokens}
    assert ours[1].keys() == theirs[1].keys()
    assert abs(ours[1]["transferred"] - theirs[1]["transferred"]) < 0.1 * prompt_tokens

"""Every route that is handed over, through the official clients, on vLLM with any connector and the plugin.

The first engine prefills and the last decodes. A lone engine must have two data-parallel ranks, which do both.
"""

import asyncio
import os
import re
import secrets
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest

from tests.real.asking import STORY, ask
from tests.real.engines import variable
from tests.real.watching import store_uri
from tests.support.router import routed, until

MOVED = "vllm:external_prefix_cache_hits_total"
TOKENS = 5


@asynccontextmanager
async def router_for(engines, **settings):
    """It isn't told the dialect."""
    if len(engines) == 1:
        settings |= {"engine": [engines[0].url], "data_parallel_size": 2, "disaggregate": "always"}
    else:
        bootstrap_port = os.environ.get("REAL_BOOTSTRAP_PORT", "none")
        settings |= {"prefill": [f"{engines[0].url} {bootstrap_port}"], "decode": [engines[-1].url]}
    async with routed(engine_state_uri=store_uri(), retries=0, **settings) as router:
        fleet, dialect = router.service.fleet, variable("REAL_KV_CONNECTOR")
        await until(lambda: all(e.report and e.health.status == "up" and e.dialect == dialect for e in fleet))
        yield router
        await router.settled()


def clients(url):
    options = {"api_key": "none", "max_retries": 0, "timeout": 500}
    return openai.AsyncOpenAI(base_url=f"{url}/v1", **options), anthropic.AsyncAnthropic(base_url=url, **options)


async def answer(url, route, model, text, stream):
    """The text, and how many of the prompt's tokens were cached, where the reply says."""
    gpt, claude = clients(url)
    common = {"model": model, "extra_body": {"temperature": 0, "cache_salt": secrets.token_hex(16)}}
    async with gpt, claude:
        if route == "messages":
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS, **common}
            if stream:
                async with claude.messages.stream(**body) as events:
                    message = await events.get_final_message()
            else:
                message = await claude.messages.create(**body)
            return message.content[0].text, message.usage.cache_read_input_tokens
        if route == "responses":
            response = await gpt.responses.create(input=text, max_output_tokens=TOKENS, stream=stream, **common)
            response = [event async for event in response][-1].response if stream else response
            return response.output_text, response.usage.input_tokens_details.cached_tokens
        completion = await gpt.completions.create(prompt=text, max_tokens=TOKENS, **common)
        return completion.choices[0].text, completion.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    ("route", "stream"),
    [("completions", False), ("responses", False), ("responses", True), ("messages", False), ("messages", True)],
)
async def test_the_kv_moves_and_the_text_is_one_engines(real_engines, route, stream):
    """The prompt is new each time, since a store may leave the salt out of its keys."""
    first, last = real_engines[0], real_engines[-1]
    model, text = await first.model(), f"Page {secrets.randbelow(10**6)}. {STORY}"
    moved = await last.metric(MOVED)
    async with router_for(real_engines) as router:
        handed_over, cached_tokens = await answer(router.url, route, model, text, stream)
    await until(lambda: last.reaches(MOVED, moved + 32))
    assert cached_tokens == 0
    assert handed_over == (await answer(first.url, route, model, text, stream))[0]
    assert route != "completions" or "marmalade" in handed_over


async def test_a_request_that_the_decode_engine_refuses_leaves_no_blocks_pinned(real_engines):
    body = {"model": await real_engines[0].model(), "prompt": f"{secrets.token_hex(4)} {STORY}"}
    async with router_for(real_engines) as router:
        for limit in (10**7, "many"):  # refused by its handler, and by its schema
            assert (await router.http.post("/v1/completions", json=body | {"max_tokens": limit})).status_code == 400
        await ask(router.url, body["model"], chat=True, max_tokens=1)
        await until(lambda: not any(e.report.state.gpu_blocks_pinned for e in router.service.fleet), 20)


async def test_a_stored_response_is_continued_and_fetched(real_engines):
    variable("VLLM_ENABLE_RESPONSES_API_STORE")
    ask = {"model": await real_engines[0].model(), "max_output_tokens": TOKENS, "temperature": 0}
    async with router_for(real_engines) as router:
        first = await router.openai.responses.create(input="My name is Ada.", **ask)
        second = await router.openai.responses.create(input="Who am I?", previous_response_id=first.id, **ask)
        assert second.usage.input_tokens > first.usage.total_tokens
        assert (await router.openai.responses.retrieve(second.id)).output_text == second.output_text


async def test_both_ranks_take_both_legs_and_have_records_of_their_own(real_engines):
    if len(real_engines) > 1:
        pytest.skip("for one engine with two ranks")
    (engine,) = real_engines

    async def moved():
        text = (await engine.call("/metrics")).text
        return [float(each) for each in re.findall(rf"(?m)^{MOVED}{{.*}} (\S+)$", text)]

    async def both_rose():
        return all(now > then for now, then in zip(await moved(), before, strict=True))

    before, model = await moved(), await engine.model()
    expected = await ask(engine.url, model, max_tokens=3)
    async with router_for(real_engines, policy="round_robin") as router:
        assert await asyncio.gather(*[ask(router.url, model, max_tokens=3) for _ in range(2)]) == [expected] * 2
        assert [(e.spec.rank, e.report.state.dp_rank) for e in router.service.fleet] == [(0, 0), (1, 1)]
    assert len(before) == 2 and await until(both_rose)

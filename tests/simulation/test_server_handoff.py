import asyncio
import json
import sys

import httpx
import pytest

from router.simulation.server import Connector, expected_text
from tests.support.engines import ScriptedEngine, running
from tests.support.router import text_of, until

BODY = {"model": "sim", "prompt": "The river runs past the old mill. " * 20, "max_tokens": 8}


@pytest.fixture
async def client():
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
async def pair():
    async with running(ScriptedEngine(), ScriptedEngine()) as engines:
        yield engines


async def prefill(client, url, body=BODY):
    leg = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return (await client.post(f"{url}/v1/completions", json=leg)).json()["kv_transfer_params"]


async def decode(client, url, params, **changes):
    return await client.post(f"{url}/v1/completions", json={**BODY, "kv_transfer_params": params, **changes})


async def test_a_hand_off_moves_kv_and_unpins_it(client, pair):
    p, d = pair
    params = await prefill(client, p.url)
    assert p.pinned_blocks == 11
    reply = await decode(client, d.url, params)
    assert text_of(reply) == expected_text(BODY)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert (d.counters.transferred_tokens, d.counters.prefilled_tokens) == (170, 0)
    await until(lambda: p.used_blocks == d.used_blocks == p.pinned_blocks == 0)


async def test_spent_parameters_give_wrong_text(client, pair):
    p, d = pair
    params = await prefill(client, p.url)
    await decode(client, d.url, params)
    assert text_of(await decode(client, d.url, params)) != expected_text(BODY)
    assert p.counters.late_reads == 1


async def test_parameters_of_another_prompt_give_wrong_text(client, pair):
    p, d = pair
    params = await prefill(client, p.url, {"prompt": "something else"})
    assert text_of(await decode(client, d.url, params)) != expected_text(BODY)


async def test_a_late_read_gives_wrong_text_and_spoils_the_cache(client):
    async with running(ScriptedEngine(lease_s=0.05), ScriptedEngine()) as (p, d):
        params = await prefill(client, p.url)
        await until(lambda: p.counters.expired_leases == 1)
        assert p.pinned_blocks == 0
        assert text_of(await decode(client, d.url, params)) != expected_text(BODY)
        assert text_of(await decode(client, d.url, None)) != expected_text(BODY)


async def test_a_lease_runs_out_while_the_decode_engine_is_inside_a_step(client):
    async with running(ScriptedEngine(lease_s=0.3), ScriptedEngine(lease_s=0.3)) as (p, d):
        await d.long_step()
        leg = asyncio.create_task(decode(client, d.url, await prefill(client, p.url)))
        await until(lambda: p.counters.expired_leases == 1)
        d.thaw()
        assert text_of(await leg) != expected_text(BODY)


@pytest.mark.parametrize("fault", ["stop", "restart"])
async def test_a_transfer_from_a_lost_engine_fails(client, pair, fault):
    p, d = pair
    params = await prefill(client, p.url)
    await getattr(p, fault)()
    assert (await decode(client, d.url, params)).status_code == 500
    streamed = await decode(client, d.url, params, stream=True)
    first, last = streamed.text.split("\n\n")[:-1]
    assert (streamed.status_code, json.loads(first[6:])["error"]["code"], last) == (200, 500, "data: [DONE]")
    assert d.used_blocks == 0


async def test_a_refusal_releases_but_a_schema_error_does_not(client, pair):
    p, d = pair
    await decode(client, d.url, await prefill(client, p.url))
    params = await prefill(client, p.url)
    assert (await decode(client, d.url, params, max_tokens="x")).status_code == 400
    await client.post(f"{d.url}/v1/completions", json=BODY)
    assert p.pinned_blocks > 0
    assert (await decode(client, d.url, params, model="nope")).status_code == 404
    await until(lambda: p.pinned_blocks == 0)


async def test_an_idle_stranger_releases_only_at_its_next_request(client, pair):
    p, d = pair
    await decode(client, d.url, await prefill(client, p.url), model="nope")
    await asyncio.sleep(0.1)
    assert p.pinned_blocks > 0
    await decode(client, d.url, None)
    await until(lambda: p.pinned_blocks == 0)


async def test_several_prompts_pin_each_and_return_one_hand_off(client, pair):
    p, d = pair
    params = await prefill(client, p.url, {"prompt": [BODY["prompt"], "blue whale"]})
    await decode(client, d.url, params)
    await until(lambda: p.pinned_blocks == 1)


async def test_a_plain_replica_returns_no_parameters(client):
    async with ScriptedEngine(connector=Connector) as engine:
        assert await prefill(client, engine.url) is None
        assert (engine.pinned_blocks, engine.state().kv_lease_s) == (0, None)


async def test_kv_moves_between_processes_until_the_holder_is_killed(client):
    command = [sys.executable, "-m", "router.simulation.server", "--roles", "prefill", "--speed", "20"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        _, url = (await process.stdout.readline()).decode().split()
        async with ScriptedEngine() as d:
            assert text_of(await decode(client, d.url, await prefill(client, url))) == expected_text(BODY)
            params = await prefill(client, url)
            assert (await client.get(f"{url}/simulation/counters")).json()["pinned_blocks"] == 11
            process.kill()
            await process.wait()
            assert (await decode(client, d.url, params)).status_code == 500
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()

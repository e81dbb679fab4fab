"""A small request skips uvicorn's cycle, and a client can't tell."""

import asyncio
import json

import pytest

from router.api.inference import Inference
from router.simulation.server import expected_text
from router.transport.shortcut import Exchange
from tests.support.engines import ScriptedEngine, running
from tests.support.router import completion, pair, raw_client, routed, text_of, until

COMPLETIONS = "/v1/completions"
BY_ASGI = {"content-encoding": "identity"}
BODY = json.dumps(completion()).encode()
HEAD = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(BODY)


@pytest.fixture
def shortcuts(monkeypatch):
    """The bodies of the requests that took it."""
    taken, run = [], Exchange.run
    monkeypatch.setattr(Exchange, "run", lambda *call: taken.append(call[-1]) or run(*call))
    return taken


async def read_until(reader, ending):
    return await asyncio.wait_for(reader.readuntil(ending), 30)


@pytest.mark.parametrize(
    "body",
    [completion(), completion(stream=True), completion(max_tokens=-1), completion(model="other"), ["not an object"]],
)
async def test_both_ways_give_the_same_reply_on_one_connection(shortcuts, body):
    async with pair() as (router, _, _):
        ways = [{}, BY_ASGI, {}, BY_ASGI]
        replies = [await router.http.post(COMPLETIONS, json=body, headers=way) for way in ways]
        assert len(shortcuts) == 2 and len(router.listener._server.connections) == 1
    seen = [
        (reply.status_code, sorted(reply.headers), text_of(reply) if reply.is_success else reply.json())
        for reply in replies
    ]
    assert seen == seen[:1] * 4


async def test_keys_and_the_size_limit_bind_it(shortcuts):
    async with pair(client_api_key=["k"], max_payload_size=1024) as (router, prefill, _):
        assert (await router.http.post(COMPLETIONS, json=completion())).status_code == 401
        reply = await router.http.post(COMPLETIONS, json=completion("x" * 1024), headers={"x-api-key": "k"})
        assert (reply.status_code, len(shortcuts), prefill.generations) == (413, 2, [])


async def test_a_large_body_is_left_to_uvicorn(shortcuts):
    body = completion(padding="x" * (64 << 10))
    async with pair() as (router, _, _):
        assert text_of(await router.http.post(COMPLETIONS, json=body)) == expected_text(completion())
    assert not shortcuts


async def test_a_body_that_comes_after_its_head_is_not_taken_for_one():
    body = b"\r\nUpgrade: h2c\r\n".ljust(len(BODY))
    async with pair() as (router, _, _), raw_client(router, head=HEAD) as (reader, writer):
        await until(lambda: [c for c in router.listener._server.connections if c.headers])
        writer.write(body)
        assert (await read_until(reader, b"invalid_json")).startswith(b"HTTP/1.1 400")


async def test_a_slow_body_changes_hands_and_loses_nothing(shortcuts):
    async with pair() as (router, _, _), raw_client(router, head=HEAD + BODY[:10]) as (reader, writer):
        await until(lambda: router.listener._server.server_state.tasks)
        writer.write(BODY[10:])
        assert json.dumps(expected_text(completion())).encode() in await read_until(reader, b'"usage"')
    assert not shortcuts


async def test_a_shutdown_waits_for_a_body_that_has_begun():
    async with pair() as (router, _, _), raw_client(router, head=HEAD + BODY[:10]) as (reader, writer):
        (connection,) = await until(lambda: [c for c in router.listener._server.connections if c.headers])
        connection.shutdown()
        writer.write(BODY[10:])
        reply = await asyncio.wait_for(reader.read(), 30)  # to the close
        assert reply.startswith(b"HTTP/1.1 200") and b'"usage"' in reply


async def test_a_shutdown_closes_the_connection_after_the_reply_in_progress(shortcuts):
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine]) as router:
        held = []
        engine.script(lambda _, serve: held.append(serve))
        async with raw_client(router, completion(stream=True)) as (reader, _):
            await until(lambda: held)
            draining = asyncio.create_task(router.listener.drain())
            await until(lambda: not router.listener._server.connections[0].cycle.keep_alive)
            held[0]()
            reply = await asyncio.wait_for(reader.read(), 30)
            await draining
    assert shortcuts and b"connection: close" in reply and reply.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")


async def test_an_idle_connection_is_closed_at_the_keep_alive_limit(shortcuts, monkeypatch):
    monkeypatch.setattr("router.serve._KEEP_ALIVE_S", 0.1)
    async with pair() as (router, _, _), raw_client(router, completion()) as (reader, _):
        assert b'"usage"' in await asyncio.wait_for(reader.read(), 30)
    assert shortcuts


async def test_a_fault_in_the_router_is_a_500(monkeypatch, caplog):
    async with pair() as (router, _, _):
        with monkeypatch.context() as patch:
            patch.setattr(Inference, "_understand", None)
            reply = await router.http.post(COMPLETIONS, json=completion())
        assert (reply.status_code, reply.json()["error"]["code"]) == (500, "router_error")
        assert text_of(await router.http.post(COMPLETIONS, json=completion()))
    assert any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize("value", [b"a\rx-forged: 1", b"a\x00", b"a\r\n x-forged: 1"])
async def test_an_engines_header_cant_break_a_line(value):
    def answer(exchange, serve):
        exchange.connection.transport.write(b"HTTP/1.1 200 OK\r\nx-odd: %b\r\ncontent-length: 2\r\n\r\n{}" % value)

    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine], retries=0) as router:
        engine.script(answer)
        async with raw_client(router, completion()) as (reader, _):
            lines = (await read_until(reader, b"\r\n\r\n")).split(b"\r\n")
    assert not [line for line in lines if line.lstrip().startswith(b"x-forged") or b"\r" in line or b"\0" in line]

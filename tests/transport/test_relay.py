"""Streams reach the client whole, at once, and no faster than it reads."""

import asyncio
import json
import socket

import pytest

from router.simulation.server import expected_text
from tests.support.engines import HugeEvent, ScriptedEngine, running
from tests.support.router import chat, completion, events_of, pair, raw_client, routed, text_of, until

COMPLETIONS = "/v1/completions"
STREAM = completion(stream=True)


@pytest.fixture(params=["shortcut", "direct", "plain ASGI"], autouse=True)
def each_way_of_writing(request, monkeypatch):
    if request.param != "shortcut":
        monkeypatch.setattr("router.transport.shortcut._MAX_BODY_BYTES", 0)
    if request.param == "plain ASGI":
        monkeypatch.setattr("router.transport.client.CONNECTION", "not offered")


class ByHand:
    """A stream that the test writes itself."""

    exchange = None

    def __call__(self, exchange, serve):
        exchange.on_hang_up = lambda: None
        exchange.start_stream()
        self.exchange = exchange


async def test_each_event_is_forwarded_before_the_next_exists():
    pieces = [b'data: {"n": 1}\n\n', b": keep-alive\n\n", b'data: {"n": 2}\r\n\r\n', b"data: [DONE]\n\n"]
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine]) as router:
        engine.script(stream := ByHand())
        async with raw_client(router, STREAM) as (reader, _):
            await until(lambda: stream.exchange)
            for piece in pieces:
                stream.exchange.write(piece[:5])
                await asyncio.sleep(0.01)
                stream.exchange.write(piece[5:])
                received = await asyncio.wait_for(reader.readuntil(piece), 30)
                assert piece != pieces[0] or b"content-type: text/event-stream; charset=utf-8\r\n" in received


async def test_a_chats_role_waits_only_a_moment_for_its_first_token():
    role = b'data: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine]) as router:
        engine.script(stream := ByHand())
        async with raw_client(router, chat(stream=True), path="/v1/chat/completions") as (reader, _):
            (await until(lambda: stream.exchange)).write(role)
            assert b" 200 " in await asyncio.wait_for(reader.readuntil(role), 30)


async def test_a_megabyte_event_is_relayed_intact():
    async with pair() as (router, _, decode):
        decode.script(HugeEvent(1 << 20))
        reply = await router.http.post(COMPLETIONS, json=STREAM)
    assert json.loads(events_of(reply)[0])["padding"] == "x" * (1 << 20)
    assert text_of(reply) == expected_text(STREAM)


async def test_a_slow_reader_holds_back_only_its_own_stream_and_loses_nothing():
    event, written = b"data: " + b"x" * 65_528 + b"\n\n", 0
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine], idle_timeout_secs=1) as router:
        engine.script(stream := ByHand())
        async with raw_client(router, STREAM) as (reader, writer):
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
            upstream = (await until(lambda: stream.exchange)).connection.transport
            while upstream.get_write_buffer_size() < 4 << 20:
                stream.exchange.write(event)
                written += 1
                assert written < 2000, "the router goes on reading for a client that doesn't"
                await asyncio.sleep(0.001)
            (connection,) = router.listener._server.connections
            assert connection.transport.get_write_buffer_size() < 2 << 20
            assert text_of(await router.http.post(COMPLETIONS, json=STREAM)) == expected_text(STREAM)
            await asyncio.sleep(1.2)  # a stream that its reader holds back isn't idle
            stream.exchange.write(b"data: [DONE]\n\n")
            stream.exchange.end_stream()
            received = bytearray()
            while not received.endswith(b"\r\n0\r\n\r\n"):
                received += await asyncio.wait_for(reader.read(1 << 20), 30)
    assert received.count(event) == written and b"data: [DONE]" in received[-40:]


async def test_a_hang_up_is_noticed_after_a_large_body():
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine]) as router:
        engine.script(ByHand())
        async with raw_client(router, completion(stream=True, padding="x" * 500_000)):
            await until(lambda: engine.open_requests)
        await until(lambda: not engine.open_requests, 10)

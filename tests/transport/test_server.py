"""Pins what the router uses of uvicorn's internals, and the limits that it adds to them."""

import asyncio
import json

from router.simulation.server import expected_text
from router.transport.client import DirectClient
from tests.support.router import completion, pair, raw_client, text_of, until

COMPLETIONS = "/v1/completions"


async def status_of(reader):
    return int((await asyncio.wait_for(reader.readline(), 30)).split()[1])


async def test_streams_are_written_straight_to_the_socket_which_stays_usable(monkeypatch):
    writes, write = [], DirectClient.write
    monkeypatch.setattr(DirectClient, "write", lambda client, data: (writes.append(data), write(client, data)))
    async with pair() as (router, _, _):
        body = completion(stream=True)
        replies = [await router.http.post(COMPLETIONS, json=body) for _ in range(3)]
        assert len(router.listener._server.connections) == 1
    assert [text_of(reply) for reply in replies] == [expected_text(body)] * 3
    assert b"".join(writes) == b"".join(reply.content for reply in replies)


async def test_pipelined_requests_are_answered_in_order():
    bodies = [json.dumps(completion(stream=stream)).encode() for stream in (True, False, True)]
    form = b"POST /v1/completions HTTP/1.1\r\nx-request-id: r%d\r\ncontent-length: %d\r\n\r\n%b"
    head = b"".join(form % (number, len(body), body) for number, body in enumerate(bodies))
    async with pair() as (router, _, _), raw_client(router, head=head) as (reader, _):
        for number, ending in enumerate([b"[DONE]", b'"usage"', b"[DONE]"]):
            assert b"x-request-id: r%d" % number in await asyncio.wait_for(reader.readuntil(ending), 30)


async def test_an_offer_of_http_2_is_passed_over_and_the_body_still_read():
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAEAAEAA", "Upgrade": "h2c"}
    async with pair() as (router, _, _):
        for _ in range(2):
            reply = await router.http.post(COMPLETIONS, json=completion(), headers=offer)
            assert text_of(reply) == expected_text(completion())


async def test_http_1_0_gets_its_stream_and_its_hang_up_is_noticed():
    body = json.dumps(completion(max_tokens=100_000, stream=True)).encode()
    head = b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    async with pair({"speed": 1}) as (router, _, decode):
        async with raw_client(router, head=head) as (reader, _):
            await asyncio.wait_for(reader.readuntil(b"data: "), 30)
        await until(lambda: decode.open_requests == 0)
        await router.settled()


async def test_headers_past_the_limit_are_refused():
    async with pair() as (router, prefill, _):
        many = {f"x-{number}": "1" for number in range(201)}
        assert (await router.http.post(COMPLETIONS, json=completion(), headers=many)).status_code == 431
        async with raw_client(router, head=b"GET /health HTTP/1.1\r\nx-long: " + b"x" * 70_000) as (reader, _):
            assert await status_of(reader) == 431
        assert not prefill.generations


async def test_a_client_that_stops_sending_is_dropped():
    unfinished_body = b'POST /v1/completions HTTP/1.1\r\ncontent-length: 100\r\n\r\n{"a'
    async with pair(upload_timeout_secs=0.2) as (router, _, _):
        for head in (b"", b"POST /v1/comp", unfinished_body):
            async with raw_client(router, head=head) as (reader, _):
                assert await status_of(reader) == 408
                assert b"upload_timeout" in await asyncio.wait_for(reader.read(), 30)


async def test_connections_past_the_limit_are_shed_and_no_engine_is_blamed():
    async with pair(max_connections=1) as (router, *engines):
        async with raw_client(router, head=b""):
            await until(lambda: router.listener._server.connections)
            reply = await router.http.post(COMPLETIONS, json=completion())
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "too_many_connections")
            assert (await router.http.get("/health")).status_code == 200
        await until(lambda: not router.listener._server.connections)
        assert text_of(await router.http.post(COMPLETIONS, json=completion()))
        assert [router.member(engine).health.status for engine in engines] == ["up", "up"]


async def test_idle_connections_make_way_when_room_is_short():
    probe = b"GET /health HTTP/1.1\r\n\r\n"
    async with pair(max_connections=1) as (router, _, _), raw_client(router, head=probe) as (reader, _):
        assert b"alive" in await asyncio.wait_for(reader.read(), 30)

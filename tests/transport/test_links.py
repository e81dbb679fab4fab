"""Connections to engines are kept, but never trusted to be still open."""

import asyncio
import socket

from tests.support.engines import Hang, Reset, ScriptedEngine, reset, running
from tests.support.router import completion, pair, raw_client, routed, text_of, until

COMPLETIONS = "/v1/completions"


async def test_a_connection_is_used_again():
    async with pair() as (router, prefill, _):
        used = set()
        prefill.script(lambda exchange, serve: (used.add(exchange.connection), serve()), times=5)
        for _ in range(5):
            assert text_of(await router.http.post(COMPLETIONS, json=completion()))
        assert len(used) == 1


async def test_requests_sent_just_as_the_engine_closes_idle_connections_all_succeed():
    async with pair({"keep_alive_s": 0.05}, retries=0) as (router, *engines):
        for step in range(30):
            assert text_of(await router.http.post(COMPLETIONS, json=completion(max_tokens=1)))
            await asyncio.sleep(0.04 + step / 2000)
        assert [router.member(engine).health.status for engine in engines] == ["up", "up"]


async def test_a_kept_connection_that_turns_out_closed_costs_no_retry():
    async with pair(retries=0) as (router, prefill, _):
        prefill.script(None, Reset())
        for _ in range(2):
            assert text_of(await router.http.post(COMPLETIONS, json=completion()))


async def test_a_kept_connection_that_breaks_during_the_work_is_a_failure_like_any_other():
    async with pair(retries=0) as (router, prefill, _):
        prefill.script(None, lambda exchange, _: asyncio.get_running_loop().call_later(1.2, reset, exchange))
        replies = [await router.http.post(COMPLETIONS, json=completion()) for _ in range(2)]
        assert ([reply.status_code for reply in replies], len(prefill.generations)) == ([200, 502], 2)


async def test_the_kernel_watches_for_an_engines_host_that_has_vanished():
    async with pair() as (router, _, decode):
        decode.script(Hang())
        async with raw_client(router, completion()):
            await until(lambda: decode.generations)
            (journey,) = router.service.journeys
            sock = journey._attempt.decode.reply._transport.get_extra_info("socket")
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 5


async def test_there_is_no_hidden_limit_on_open_streams():
    async with running(ScriptedEngine()) as (engine,), routed(worker_urls=[engine]) as router:
        engine.freeze()
        asking = asyncio.gather(*[router.http.post(COMPLETIONS, json=completion(max_tokens=1)) for _ in range(150)])
        await until(lambda: engine.open_requests == 150)
        engine.thaw()
        assert all(map(text_of, await asking))


async def test_a_connection_that_is_never_accepted_times_out_in_the_connect_phase():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        async with routed(worker_urls=[url], connect_timeout_secs=0.2, retries=0) as router:
            reply = await router.http.post(COMPLETIONS, json=completion())
    assert (reply.status_code, reply.json()["error"]["code"]) == (504, "connect_timeout")

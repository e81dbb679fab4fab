"""What is particular to one dialect, and what happens when the router is told the wrong one."""

import asyncio
import json

import pytest

from router.simulation.server import expected_text
from router.simulation.server.bodies import ENDS_AT_ONCE
from tests.dialects.fleets import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PROMPT,
    RESPONSES,
    answer_in,
    body_for,
    deploy,
    doubles,
    fleet_of,
    right_answer,
)
from tests.support.connectors.trtllm import OlderTrtllmConnector, TrtllmConnector
from tests.support.engines import Hang, Status, running
from tests.support.metrics import scraped
from tests.support.router import chat, completion, events_of, routed, text_of, until


async def test_a_mooncake_engine_under_nixl_answers_without_a_hand_off_and_is_counted():
    async with fleet_of("mooncake", kv_connector="nixl") as fleet:
        await fleet.answers_right(stream=True)
        assert "kv_transfer_params" not in fleet.decode.legs[0].json
        assert (await scraped(fleet.router.http)).total("retries_total", cause="no_handoff") == 1
        await fleet.is_clean()


async def test_nixl_in_push_mode_gets_no_decode_leg_that_would_wait():
    async with fleet_of("nixl") as fleet:
        fleet.prefill.script(Status(200, {"kv_transfer_params": {"remote_engine_id": "p", "transfer_mode": "push"}}))
        await fleet.answers_right()
        assert "kv_transfer_params" not in fleet.decode.legs[0].json


async def test_mooncake_keeps_a_prefill_from_ending_on_its_token():
    async with fleet_of("mooncake") as fleet:
        await fleet.post(CHAT, chat(PROMPT + ENDS_AT_ONCE, stop=["x"], stop_token_ids=[7]))
        first, second = fleet.prefill.legs[0].json, fleet.decode.legs[0].json
        assert first["ignore_eos"] and not {"stop", "stop_token_ids"} & first.keys()
        assert "ignore_eos" not in second and second["stop_token_ids"] == [7]
        assert fleet.decode.counters.transfers == 1


async def test_mooncake_asks_for_no_kv_that_a_message_has_dropped():
    async with fleet_of("mooncake") as fleet:
        assert answer_in(await fleet.post(MESSAGES, chat(PROMPT + ENDS_AT_ONCE)), MESSAGES) == ""
        assert "kv_transfer_params" not in fleet.decode.legs[0].json


async def test_mooncake_never_releases_a_transfer_that_may_have_been_read():
    """Its first token is held back, so the router can't know that the KV has left."""
    async with fleet_of("mooncake") as fleet:
        request = asyncio.create_task(fleet.post(CHAT, chat(PROMPT, max_tokens=50_000)))
        await until(lambda: fleet.decode.counters.transfers)
        request.cancel()
        await fleet.is_clean()
        assert len(fleet.decode.legs) == 1


async def test_a_wrong_bootstrap_port_pins_nothing_and_is_named(caplog):
    async with running(*doubles("mooncake", ["prefill", "decode"])) as (prefill, decode):
        declared = [f"{prefill.url} {decode.port}"]
        async with routed(prefill=declared, decode=[decode], kv_connector="mooncake") as router:
            assert text_of(await router.http.post(CHAT, json=chat(PROMPT))) == right_answer(CHAT)
            assert not prefill.legs
            await until(lambda: f"bootstrap server on port {decode.port}" in caplog.text)


@pytest.mark.parametrize("dialect", ["nixl", "mooncake", "shared-store", "sglang"])
async def test_a_thinking_budget_above_the_prefill_legs_limit(dialect):
    body = chat(PROMPT, thinking={"type": "enabled", "budget_tokens": 4})
    async with fleet_of(dialect) as fleet:
        assert answer_in(await fleet.post(MESSAGES, body), MESSAGES) == right_answer(MESSAGES)
        assert fleet.decode.received_tokens


async def test_a_shared_store_that_has_lost_the_kv_costs_only_time():
    engines = [*doubles("shared-store", ["prefill"]), *doubles("shared-store", ["decode"])]
    async with deploy(engines, kv_connector="shared-store") as fleet:
        await fleet.answers_right()
        assert not fleet.decode.received_tokens and fleet.decode.legs[0].json == chat(PROMPT)


@pytest.mark.parametrize("stream", [False, True])
async def test_sglang_cancels_the_decode_leg_when_the_prefill_fails(stream):
    async with fleet_of("sglang", retries=0) as fleet:
        gate = asyncio.Event()

        def fail_later(exchange, serve):
            fail_later.task = asyncio.create_task(gate.wait())
            fail_later.task.add_done_callback(lambda _: Status(500)(exchange, serve))

        fleet.prefill.script(fail_later)
        request = asyncio.create_task(fleet.post(CHAT, chat(PROMPT, stream=stream)))
        await until(lambda: fleet.prefill.connector.waits)
        gate.set()
        assert (await request).status_code == 500
        await fleet.is_clean()


async def test_sglang_cancels_the_prefill_leg_when_the_decode_fails_and_takes_a_new_room():
    async with fleet_of("sglang", decodes=2, policy="round_robin") as fleet:
        fleet.decode.script(Status(500))
        while not fleet.decode.legs:
            await fleet.answers_right()
        rooms = [leg.json["bootstrap_room"] for leg in fleet.prefill.legs]
        assert len(set(rooms)) == len(rooms) > 1
        await fleet.is_clean()


async def test_sglang_legs_carry_their_own_ids_and_not_the_clients_rank():
    async with fleet_of("sglang", engines={"data_parallel_size": 2}) as fleet:
        await fleet.answers_right(rid="mine", routed_dp_rank=1)
        legs = [fleet.prefill.legs[0], fleet.decode.legs[0]]
        assert [leg.json["rid"] for leg in legs] == [leg.headers["x-request-id"] for leg in legs]
        assert not any("routed_dp_rank" in leg.json for leg in legs)


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (CHAT, chat(n=2), "`n`"),
        (COMPLETIONS, completion(echo=True, logprobs=1), "`echo` with `logprobs`"),
        (RESPONSES, body_for(RESPONSES, previous_response_id="resp_1"), "`previous_response_id`"),
        (RESPONSES, body_for(RESPONSES, background=True), "`background`"),
        ("/v1/embeddings", {"model": "sim", "input": "x"}, "/v1/embeddings"),
    ],
)
async def test_what_sglang_workers_cannot_serve_is_refused_with_the_reason(path, body, reason):
    async with fleet_of("sglang") as fleet:
        reply = await fleet.post(path, body)
        assert reply.status_code == 400 and reason in reply.json()["error"]["message"]
        assert all(each.method == "GET" for each in (*fleet.prefill.requests, *fleet.decode.requests))


async def test_an_sglang_adapter_may_be_named_after_its_base():
    engines = [*doubles("sglang", ["prefill", "decode"], adapters=("tuned",)), *doubles("sglang", ["decode"])]
    async with deploy(engines, policy="round_robin") as fleet:
        for _ in range(2):
            reply = await fleet.post(CHAT, chat(PROMPT, model="sim:tuned"))
            assert text_of(reply) == right_answer(CHAT, adapter="tuned")
        assert (await fleet.post(CHAT, chat(model="other:tuned"))).json()["error"]["code"] == "model_not_found"


async def test_a_plain_sglang_server_beside_the_workers_takes_what_they_cannot():
    body = chat(PROMPT, n=2)
    async with (
        running(*doubles("sglang", ["prefill", "decode", "mixed"])) as (prefill, decode, plain),
        routed(prefill=[prefill.declared], decode=[decode], engine=[plain]) as router,
    ):
        assert text_of(await router.http.post(CHAT, json=body)) == expected_text(body)
        assert len(plain.legs) == 1 and "bootstrap_room" not in plain.legs[0].json


async def test_a_trtllm_worker_is_asked_twice_only_when_its_build_changes():
    async with fleet_of("trtllm", engines={"connector": OlderTrtllmConnector}) as fleet:
        for number in range(3):
            await fleet.answers_right(text=f"{number} {PROMPT}")
        assert (len(fleet.prefill.legs), fleet.decode.counters.transfers) == (4, 3)
        for engine in (fleet.prefill, fleet.decode):
            engine.connector.__class__ = TrtllmConnector
        for number in range(3, 6):
            await fleet.answers_right(text=f"{number} {PROMPT}")
        assert (len(fleet.prefill.legs), fleet.decode.counters.transfers) == (8, 6)


async def test_an_older_trtllm_build_gives_the_client_its_own_error():
    async with fleet_of("trtllm", engines={"connector": OlderTrtllmConnector}) as fleet:
        await fleet.answers_right()
        reply = await fleet.post(CHAT, chat(PROMPT, max_tokens=10**7))
        assert reply.status_code == 400 and "disagg_request_id" not in reply.text


@pytest.mark.parametrize(("key", "status"), [("shared", 200), ("another", 400), (None, 400)])
async def test_trtllm_hand_offs_are_signed(key, status):
    class Guarded(TrtllmConnector):
        auth_key = "shared"

    async with fleet_of("trtllm", engines={"connector": Guarded}, kv_handoff_key=key) as fleet:
        assert (await fleet.post(CHAT, chat(PROMPT))).status_code == status


async def test_a_trtllm_context_worker_that_finishes_gives_the_answer_as_a_stream():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    message = {"role": "assistant", "content": "Yes", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "stop", "disaggregated_params": {"request_type": "x"}}
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    finished = {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "sim",
        "choices": [choice],
        "usage": usage,
    }
    async with fleet_of("trtllm") as fleet:
        fleet.prefill.script(Status(200, finished | {"prompt_token_ids": [1, 2, 3]}), times=2)
        async with fleet.router.openai.chat.completions.stream(
            **chat(), stream_options={"include_usage": True}
        ) as stream:
            answer = await stream.get_final_completion()
        assert (answer.choices[0].message.content, answer.usage.total_tokens) == ("Yes", 4)
        assert answer.choices[0].message.tool_calls[0].function.name == "f"
        only, done = events_of(await fleet.post(CHAT, chat(stream=True)))
        assert done == "[DONE]" and "prompt_token_ids" not in json.loads(only) and not fleet.decode.legs


async def test_trtllm_serves_the_other_routes_on_one_worker():
    async with fleet_of("trtllm") as fleet:
        for path in (RESPONSES, MESSAGES):
            await fleet.answers_right(path)
        assert not fleet.prefill.legs


@pytest.mark.parametrize("dialect", ["mooncake", "trtllm"])
@pytest.mark.parametrize("nonsense", [b"[]", b"not json", b'{"choices":[]}', b'{"choices":[{"finish_reason":7}]}'])
async def test_a_prefill_reply_that_makes_no_sense_falls_back(dialect, nonsense):
    async with fleet_of(dialect) as fleet:
        fleet.prefill.script(Status(200, nonsense))
        await fleet.answers_right()
        assert not fleet.decode.received_tokens


async def test_sglang_gives_up_on_both_legs_when_the_decode_worker_never_comes():
    async with fleet_of("sglang", first_token_timeout_secs=0.2, retries=0) as fleet:
        fleet.decode.script(Hang())
        assert (await fleet.post(CHAT, chat(PROMPT, stream=True))).status_code == 504
        await fleet.is_clean()

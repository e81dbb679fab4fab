"""What every dialect must do when nothing fails, through the real router."""

import asyncio

import pytest

from router.handoff.dialects import DIALECTS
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
    cached_tokens_in,
    fleet_of,
    right_answer,
)
from tests.support.router import chat, completion, text_of

pytestmark = pytest.mark.parametrize("dialect", DIALECTS)


def handed_over_routes(dialect):
    return (CHAT, COMPLETIONS) if dialect == "trtllm" else (CHAT, COMPLETIONS, MESSAGES, RESPONSES)


async def test_kv_moves_and_the_answer_is_right_on_every_route(dialect):
    async with fleet_of(dialect) as fleet:
        for path in handed_over_routes(dialect):
            for stream in (False, True):
                received = fleet.decode.received_tokens
                await fleet.answers_right(path, f"{path} {stream} {PROMPT}", stream=stream)
                assert fleet.decode.received_tokens - received > 90, path
        await fleet.is_clean()
        assert fleet.prefill.counters.generated_tokens == len(fleet.prefill.legs) == len(fleet.decode.legs)


async def test_concurrent_requests_each_get_their_own_kv(dialect):
    async with fleet_of(dialect, 2, 2) as fleet:
        await asyncio.gather(*[fleet.answers_right(text=f"{n} {PROMPT}", stream=bool(n % 2)) for n in range(24)])
        assert sum(engine.received_tokens for engine in fleet.decodes) > 24 * 90
        await fleet.is_clean()


async def test_limits_and_stops_reach_the_decode_leg_and_not_the_prefill(dialect):
    plain = chat(PROMPT, max_tokens=12)
    first_word, third_word = expected_text(plain)[:4], expected_text(plain)[8:12]
    bodies = [
        chat(PROMPT, max_tokens=1),
        chat(PROMPT, max_tokens=12, min_tokens=6),
        chat(PROMPT, max_tokens=None, max_completion_tokens=5),
        plain | {"stop": [third_word]},
        plain | {"stop": [first_word]},
        plain | {"stream": True, "stream_options": {"include_usage": True}},
    ]
    async with fleet_of(dialect) as fleet:
        for body in bodies:
            assert text_of(await fleet.post(CHAT, body)) == expected_text(body), body
        await fleet.is_clean()
        assert fleet.prefill.counters.generated_tokens == len(bodies)


async def test_a_first_token_that_ends_the_answer(dialect):
    async with fleet_of(dialect) as fleet:
        for path in handed_over_routes(dialect):
            for stream in (False, True):
                reply = await fleet.post(path, body_for(path, PROMPT + ENDS_AT_ONCE, stream=stream))
                assert answer_in(reply, path) == ""
                assert "disaggregated_params" not in reply.text
        await fleet.is_clean()


async def test_the_client_sees_the_prefill_engines_cache_hit(dialect):
    async with fleet_of(dialect) as fleet:
        for path in handed_over_routes(dialect):
            for stream in (False, True):
                options = {"stream_options": {"include_usage": True}} if stream and path in (CHAT, COMPLETIONS) else {}
                text = f"{path} {stream} {PROMPT}"
                replies = [await fleet.answers_right(path, text, stream=stream, **options) for _ in range(2)]
                (cold, total), (warm, same_total) = (cached_tokens_in(reply, path) for reply in replies)
                assert cold == 0 and warm == (total - 1) // 16 * 16 and total == same_total, (path, stream)


async def test_a_clients_own_transfer_fields_never_reach_an_engine(dialect):
    forged = {
        "kv_transfer_params": {"do_remote_prefill": True, "transfer_id": "forged"},
        "disaggregated_params": {"request_type": "forged"},
        "bootstrap_host": "forged",
    }
    async with fleet_of(dialect) as fleet:
        await fleet.answers_right(**forged)
        assert not any(b"forged" in leg.body for leg in (*fleet.prefill.legs, *fleet.decode.legs))


async def test_several_prompts_or_samples_never_share_a_hand_off(dialect):
    prompts, samples = completion([PROMPT, PROMPT[::-1]]), completion(PROMPT, n=3)
    async with fleet_of(dialect) as fleet:
        choices = (await fleet.post(COMPLETIONS, prompts)).json()["choices"]
        assert [choice["text"] for choice in choices] == [expected_text(prompts, index) for index in range(2)]
        reply = await fleet.post(COMPLETIONS, samples)
        if dialect == "sglang":
            assert reply.status_code == 400 and "`n`" in reply.json()["error"]["message"]
        else:
            assert [c["text"] for c in reply.json()["choices"]] == [expected_text(samples, index) for index in range(3)]
        await fleet.is_clean()


async def test_both_legs_name_the_adapter(dialect):
    async with fleet_of(dialect, engines={"adapters": ("tuned",)}) as fleet:
        await fleet.answers_right()
        reply = await fleet.post(CHAT, chat(PROMPT, model="tuned"))
        assert text_of(reply) == right_answer(CHAT, adapter="tuned") != right_answer(CHAT)
        await fleet.is_clean()


async def test_the_engines_key_goes_on_both_legs_and_nowhere_else(dialect):
    async with fleet_of(dialect, engines={"api_key": "secret"}, api_key="secret") as fleet:
        await fleet.answers_right()
        assert fleet.decode.received_tokens
        assert not any(
            "authorization" in each.headers for each in getattr(fleet.prefill.connector, "side_requests", ())
        )


@pytest.mark.parametrize("as_targets", [True, False])
async def test_kv_is_found_on_the_rank_that_made_it(dialect, as_targets):
    settings = {"data_parallel_size": 2 if as_targets else 1, "policy": "round_robin"}
    async with fleet_of(dialect, engines={"data_parallel_size": 2}, **settings) as fleet:
        await asyncio.gather(*[fleet.answers_right(text=f"{n} {PROMPT}") for n in range(24)])
        assert all(rank.counters.finished for rank in (*fleet.prefill.ranks, *fleet.decode.ranks))
        assert fleet.decode.received_tokens > 24 * 90
        await fleet.is_clean()


async def test_any_fleet_can_tokenize(dialect):
    async with fleet_of(dialect) as fleet:
        tokens = (await fleet.post("/tokenize", {"model": "sim", "prompt": "12345678"})).json()["tokens"]
        assert (await fleet.post("/detokenize", {"model": "sim", "tokens": tokens})).json() == {"prompt": "12345678"}

"""What every dialect must do when something fails: a right answer or a plain error, and nothing left behind."""

import asyncio

import pytest

from router.handoff.dialects import DIALECTS
from tests.dialects.fleets import CHAT, PROMPT, fleet_of
from tests.support.engines import CutAfter, Hang, Reset, ResetAfterHeaders, Status
from tests.support.router import chat, events_of, until

pytestmark = pytest.mark.parametrize("dialect", DIALECTS)


async def hang_up(request):
    request.cancel()
    await asyncio.gather(request, return_exceptions=True)


@pytest.mark.parametrize("fault", [Status(500), Status(503), Reset()], ids=["500", "503", "reset"])
async def test_a_failed_prefill_is_made_again_on_another_engine(dialect, fault):
    async with fleet_of(dialect, prefills=2, policy="round_robin") as fleet:
        fleet.prefill.script(fault)
        while not fleet.prefill.legs:
            await fleet.answers_right(text=f"{len(fleet.decode.legs)} {PROMPT}", stream=True)
        await fleet.is_clean()


async def test_a_prefill_engines_refusal_is_relayed_after_one_attempt(dialect):
    async with fleet_of(dialect) as fleet:
        fleet.prefill.script(Status(400, {"error": {"message": "the reason"}}))
        reply = await fleet.post(CHAT, chat(PROMPT, stream=True))
        assert (reply.status_code, reply.json()) == (400, {"error": {"message": "the reason"}})
        assert len(fleet.prefill.legs) == 1 and not fleet.decode.counters.generated_tokens
        await fleet.is_clean()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_decode_engines_refusal_is_relayed(dialect, stream):
    async with fleet_of(dialect, engines={"max_model_len": 8192}) as fleet:
        await fleet.answers_right(text="so that the engines have met")
        reply = await fleet.post(CHAT, chat(PROMPT, max_tokens=9000, stream=stream))
        assert reply.status_code == 400 and "8192" in reply.text
        await fleet.is_clean()


async def test_a_body_that_only_the_decode_engines_schema_refuses(dialect):
    async with fleet_of(dialect) as fleet:
        await fleet.answers_right(text="so that the engines have met")
        for fields in ({"max_tokens": "many"}, {"stream_options": {"include_usage": True}}):
            assert (await fleet.post(CHAT, chat(PROMPT, **fields))).status_code == 400
        await fleet.is_clean()


async def test_a_decode_engine_that_has_gone_costs_no_answer_and_no_blocks(dialect):
    async with fleet_of(dialect, decodes=2, policy="round_robin", health_check_interval_secs=60) as fleet:
        await fleet.decode.stop()
        for number in range(4):
            await fleet.answers_right(text=f"{number} {PROMPT}")
        await fleet.is_clean()


async def test_a_spent_hand_off_is_never_sent_again(dialect):
    async with fleet_of(dialect) as fleet:
        fleet.decode.script(ResetAfterHeaders())
        await fleet.answers_right(stream=True)
        assert len(fleet.prefill.legs) == len(fleet.decode.legs) == 2
        await fleet.is_clean()


async def test_a_cut_stream_ends_in_an_error_event(dialect):
    async with fleet_of(dialect) as fleet:
        fleet.decode.script(CutAfter(3))
        reply = await fleet.post(CHAT, chat(PROMPT, stream=True))
        assert '"error"' in events_of(reply)[-1] and len(fleet.decode.legs) == 1
        await fleet.is_clean()


async def test_a_restarted_prefill_engine_hands_over_at_once(dialect):
    async with fleet_of(dialect) as fleet:
        await fleet.answers_right()
        await fleet.prefill.restart()
        await until(lambda: fleet.router.member(fleet.prefill).health.status == "up")
        received = fleet.decode.received_tokens
        await fleet.answers_right(text=PROMPT[::-1])
        assert fleet.decode.received_tokens > received and not fleet.decode.counters.failed_transfers
        await fleet.is_clean()


async def test_with_no_prefill_engine_the_answer_is_right_or_a_503(dialect):
    async with fleet_of(dialect) as fleet:
        await fleet.prefill.stop()
        if dialect == "sglang":
            assert (await fleet.post(CHAT, chat(PROMPT))).status_code == 503
            assert (await fleet.router.http.get("/readiness")).status_code == 503
        else:
            await fleet.answers_right()
        await fleet.is_clean()


async def test_a_prefill_that_never_ends_times_out_by_name(dialect):
    async with fleet_of(dialect, prefill_timeout_secs=0.2, retries=0) as fleet:
        fleet.prefill.script(Hang())
        reply = await fleet.post(CHAT, chat(PROMPT, stream=True))
        assert (reply.status_code, reply.json()["error"]["code"]) == (504, "prefill_timeout")
        await fleet.is_clean()


async def test_hanging_up_during_the_prefill(dialect):
    async with fleet_of(dialect) as fleet:
        await fleet.prefill.long_step(2000)
        request = asyncio.create_task(fleet.post(CHAT, chat(PROMPT)))
        await until(lambda: fleet.prefill.open_requests)
        await hang_up(request)
        await until(lambda: not fleet.prefill.open_requests)
        fleet.prefill.thaw()
        await fleet.is_clean()


async def test_hanging_up_just_as_the_prefill_ends(dialect):
    async with fleet_of(dialect) as fleet:
        await fleet.answers_right(text="so that the engines have met")
        await fleet.prefill.long_step(2000)
        request = asyncio.create_task(fleet.post(CHAT, chat(PROMPT)))
        await until(lambda: fleet.prefill.open_requests)
        await hang_up(request)
        await until(lambda: not fleet.router.service.journeys)
        fleet.prefill.thaw()
        await fleet.is_clean()


async def test_hanging_up_in_the_middle_of_the_answer(dialect):
    async with fleet_of(dialect) as fleet:
        for stream in (False, True):
            generated = fleet.decode.counters.generated_tokens
            request = asyncio.create_task(
                fleet.post(CHAT, chat(f"{stream} {PROMPT}", max_tokens=50_000, stream=stream))
            )
            await until(lambda before=generated: fleet.decode.counters.generated_tokens > before)
            await hang_up(request)
            await fleet.is_clean()

"""Three vLLM engines with NIXL and the plugin: one prefills, and one of the other two is stalled by outside traffic."""

import asyncio
import statistics
import time
from itertools import pairwise

from tests.real.asking import ask
from tests.real.test_handoff import MOVED, reads_from
from tests.real.watching import Prefill, records_of, store_uri, tokens_for
from tests.support.router import routed, until


async def test_a_long_prefill_shows_at_once_and_throughout(real_engines):
    engine, model, delays = real_engines[1], await real_engines[1].model(), []
    async with records_of(engine) as records:
        longest = await tokens_for(engine, model, 12)
        for tokens in (longest // 8, longest // 8, longest):
            prefill = Prefill(engine, model, tokens)
            read_at, first = await prefill.shown(records)
            delays.append(first.sample_age_s + read_at - first.ts)
            await prefill.call
        answered_at = time.time()
        await until(lambda: any(prefill.id in each for each in records[-1][1].finished_requests))
    last_read_at, last = [each for each in records if prefill.runs_in(each[1])][-1]
    step = [state for _, state in records if first.seq <= state.seq <= last.seq]
    gap_s = max(later.ts - earlier.ts for earlier, later in pairwise(step))
    print(f"read {[round(1000 * each) for each in delays]} ms after being scheduled; then {len(step)} records", end=" ")
    print(f"in a step of {step[-1].sample_age_s:.1f} s, at most {1000 * gap_s:.0f} ms apart")
    assert statistics.median(delays) < 0.1
    assert all(prefill.runs_in(state) and state.max_prefill_remaining == prefill.tokens for state in step)
    assert max(gap_s, answered_at - last_read_at) < 2  # never stale, until the answer came
    assert (records[-1][1].max_prefill_remaining, records[-1][1].num_running) == (0, 0)


async def test_hand_offs_avoid_the_stalled_engine(real_engines):
    source, stalled, clear = real_engines[:3]
    model = await source.model()
    settings = {"prefill": [source], "decode": [stalled, clear], "big_prefill_threshold": 500}
    async with (
        routed(**settings, engine_state_uri=store_uri(), policy="cost") as by_cost,
        routed(**settings, engine_state_uri=store_uri(), policy="lexicographic") as by_rank,
        records_of(stalled) as records,
    ):
        routers = (by_cost, by_rank)
        prefill = Prefill(stalled, model, await tokens_for(stalled, model, 40))
        before = [await engine.metric(MOVED) for engine in (stalled, clear)]
        await prefill.shown(records)
        for router in routers:
            await until(lambda router=router: reads_from(router, "feed"))
            member = router.service.fleet.get(stalled.url.partition("//")[2])
            await until(lambda member=member: member.report.state.max_prefill_remaining == prefill.tokens)
        # Together, so that a router that went by its own counts would share them out.
        await asyncio.gather(*[ask(router.url, model, max_tokens=2) for router in routers for _ in range(2)])
        assert not prefill.call.done()
        await prefill.call
    await until(lambda: clear.reaches(MOVED, before[1] + 4 * 32))
    assert await stalled.metric(MOVED) == before[0]

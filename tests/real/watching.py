"""An engine's records as they reach the store, and a long prefill to see in them."""

import asyncio
import os
import random
import secrets
import time
from contextlib import asynccontextmanager, closing

from engine_state.record import decode
from engine_state.stores import open_store
from tests.real.engines import variable
from tests.support.router import until

LONGEST_STEP_TOKENS = int(os.environ.get("REAL_LONG_PROMPT_TOKENS", "2000"))  # it must fit in one step


def store_uri():
    return variable("REAL_ENGINE_STATE_URI")


@asynccontextmanager
async def records_of(engine):
    """Yields a list that gains each record that is written, with the time at which it was read."""
    records = []

    async def poll(store):
        while True:
            for state in map(decode, (await asyncio.to_thread(store.read_all)).values()):
                if state.url == engine.url and (not records or state.seq != records[-1][1].seq):
                    records.append((time.time(), state))
            await asyncio.sleep(0.01)

    with closing(open_store(store_uri())) as store:
        task = asyncio.create_task(poll(store))
        try:
            await until(lambda: len(records) > 1)
            yield records
        finally:
            task.cancel()


class Prefill:
    """A prompt of random tokens, sent straight to an engine."""

    def __init__(self, engine, model, tokens):
        self.id, self.tokens, self.sent_at = secrets.token_hex(8), tokens, time.time()
        body = {"model": model, "prompt": random.choices(range(100, 20_000), k=tokens), "max_tokens": 1}
        self.call = asyncio.create_task(engine.call("/v1/completions", body, headers={"x-request-id": self.id}))

    def runs_in(self, state):
        return any(self.id in each.id and each.phase == "running" for each in state.prefills)

    async def shown(self, records):
        return await until(lambda: next((each for each in records if self.runs_in(each[1])), None), 120)


async def tokens_for(engine, model, seconds):
    """The size of a prompt whose prefill takes this engine about that long, if one step can."""
    times = []
    for _ in range(2):
        prefill = Prefill(engine, model, 128)
        await prefill.call
        times.append(time.time() - prefill.sent_at)
    return min(max(int(128 * seconds / min(times)), 600), LONGEST_STEP_TOKENS)

"""How long pd-router takes to choose and book a request's engines in a large fleet. With no sockets."""

import time
from collections import deque
from collections.abc import Iterator
from statistics import quantiles

from benchmarks.cpu_feed import FLEET_SIZES
from benchmarks.cpu_records import PERIOD_S, record
from router.placement.demand import Demand, Prefix, Usage
from router.placement.placer import Placement
from router.service import Service
from router.settings import Settings

DECISIONS = 1000
DECISIONS_PER_RECORD = 10  # 200 requests a second
OPEN_STREAMS = 300
BLOCKS, BLOCK_TOKENS, SHARED_BLOCKS = 48, 128, 8


def decisions(rounds: int) -> Iterator[tuple[str, float]]:
    for count in FLEET_SIZES * rounds:
        times_us = quantiles(_time_decisions(count), n=100)
        yield f"µs for a decision, p50, {count:,} engines", times_us[49]
        yield f"µs for a decision, p99, {count:,} engines", times_us[98]


def _time_decisions(count: int) -> Iterator[float]:
    """Every prompt opens with the same system prompt, and half of them have been seen before."""
    prefill, decode = ([f"{role}{index}={role}{index}:1" for index in range(count // 2)] for role in "pd")
    service = Service(Settings.model_validate({"prefill": prefill, "decode": decode}))
    placer, usage = service.placer, Usage(BLOCKS * BLOCK_TOKENS, None, 100)
    ends = [BLOCK_TOKENS * (block + 1) for block in range(BLOCKS)]
    streams: deque[Placement] = deque()
    for engine in service.fleet:
        engine.health.probe_passed(0.0)
    for number in range(DECISIONS + OPEN_STREAMS):
        now = number * PERIOD_S / DECISIONS_PER_RECORD
        if number % DECISIONS_PER_RECORD == 0:
            states = [(each.name, record(each.name, "", number, each.serial % 7, (), ())) for each in service.fleet]
            service.fleet.receive(states, now)
        keys = [hash((number // 2 if block >= SHARED_BLOCKS else -2, block)) % 2**64 for block in range(BLOCKS)]
        demand, began = Demand(ends[-1], Prefix(keys, ends), 100), time.thread_time()
        placement = placer.place(demand, now)
        if number >= OPEN_STREAMS:
            yield (time.thread_time() - began) * 1e6
        assert placement is not None and placement.prefill is not None
        placer.sent(placement.prefill, now)
        placer.prefilled(placement, now + 0.002, usage)
        placer.sent(placement.decode, now + 0.002)
        placer.first_token(placement, now + 0.004)
        streams.append(placement)
        if len(streams) > OPEN_STREAMS:
            placer.finish(streams.popleft(), now + 0.004, usage)

"""Telemetry's CPU for a request, and how long its routes hold the loop: python -m benchmarks.telemetry_cost

Requests are driven through the real placer with no sockets, and only the observer's calls are timed.
"""

import asyncio
import statistics
import tempfile
import time
import timeit
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client

from engine_state.record import EngineState
from router.handoff.history import AttemptHistory, History
from router.placement.demand import Demand, Prefix, Usage
from router.service import Service
from router.settings import Settings
from router.telemetry.metrics import Metrics
from router.telemetry.scrape import scrape
from router.telemetry.status import status

_REQUESTS = 1500
_RUNS = 5


def _service(engines: int, **settings: Any) -> Service:
    prefill, decode = ([f"{role}{n}={role}{n}:1" for n in range(engines // 2)] for role in ("p", "d"))
    return Service(Settings(prefill=prefill, decode=decode, engine_state_stale_secs=1e6, **settings))


def _publish(service: Service) -> None:
    state = EngineState(0.0, 3, 0, 0.4, 0, block_size=16, gpu_blocks_total=50_000, gpu_blocks_pinned=0)
    for engine in service.fleet:
        engine.health.probe_passed(time.monotonic())
    service.fleet.receive([(engine.name, state) for engine in service.fleet], time.monotonic())


def _serve(service: Service, number: int, blocks: int) -> float:
    """One streamed request with a hand-off. Returns the seconds spent in the observer."""
    placer, observer, clock = service.placer, service.telemetry, time.perf_counter
    prefix = Prefix([hash((number, n)) % 2**64 for n in range(blocks)], [64 * (n + 1) for n in range(blocks)])
    demand, usage = Demand(64 * blocks, prefix, 16, "model"), Usage(64 * blocks, 0, 16)
    history = History(f"request-{number}", "/v1/completions", time.monotonic(), demand=demand)
    placement = placer.place(demand, time.monotonic())
    assert placement is not None and placement.prefill is not None
    history.attempts.append(attempt := AttemptHistory(placement))
    started = clock()
    observer.began(history)
    observer.placed(history, attempt)
    spent_s = clock() - started
    placer.sent(placement.prefill, time.monotonic())
    attempt.prefilled_at, attempt.prefill_usage = time.monotonic(), usage
    placer.prefilled(placement, time.monotonic(), usage)
    placer.sent(placement.decode, time.monotonic())
    attempt.first_token_at = time.monotonic()
    placer.finish(placement, time.monotonic(), usage)
    history.ended_at, history.outcome, history.status, history.usage = time.monotonic(), "ok", 200, usage
    started = clock()
    observer.ended(history)
    return spent_s + clock() - started


def _request_us(engines: int, blocks: int, log: Path | None) -> float:
    service = _service(engines, decision_log=log)
    _publish(service)
    return statistics.median(_serve(service, number, blocks) for number in range(_REQUESTS)) * 1e6


async def _held_ms(render: Callable[[], Awaitable[object]]) -> tuple[float, float]:
    """The CPU for one rendering, and its longest slice."""
    task, slices = asyncio.ensure_future(render()), []
    while not task.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        slices.append(time.thread_time() - started)
    task.result()
    return sum(slices) * 1e3, max(slices) * 1e3


async def _report_routes(engines: int) -> None:
    service = _service(engines)
    _publish(service)
    for number in range(2 * engines):
        _serve(service, number, 4)
    for path, render in (("/metrics", scrape), ("/status", status)):
        runs = [await _held_ms(partial(render, service)) for _ in range(_RUNS)]
        total_ms, longest_ms = map(statistics.median, zip(*runs, strict=True))
        print(f"{path:9} {engines:5} engines: {total_ms:6.1f} ms of CPU, at most {longest_ms:.1f} ms at a stretch")


def _report_library() -> None:
    theirs, ours = prometheus_client.Counter("c", "c", ["engine", "leg"], registry=None), Metrics().prompt_tokens

    def add() -> None:
        ours.values["p0", "prefill"] += 1

    for name, update in (("prometheus-client", lambda: theirs.labels("p0", "prefill").inc()), ("ours", add)):
        print(f"one labelled counter, {name}: {min(timeit.repeat(update, number=1000)) * 1e3:.2f} µs")


def main() -> None:
    print("engines  prefix blocks  µs a request  with --decision-log   (medians)")
    with tempfile.TemporaryDirectory() as folder:
        for engines, blocks in ((4, 4), (4, 128), (1024, 4)):
            plain, logged = (_request_us(engines, blocks, log) for log in (None, Path(folder, "log")))
            print(f"{engines:7}  {blocks:13}  {plain:12.1f}  {logged:19.1f}")
    for engines in (8, 1024):
        asyncio.run(_report_routes(engines))
    _report_library()


if __name__ == "__main__":
    main()

"""Telemetry's CPU for a request, and how long its routes hold the loop: python -m benchmarks.telemetry_cost

Requests are driven through the real placer with no sockets, with telemetry and without. The figure is the difference.
"""

import asyncio
import itertools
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
from router.api.monitoring.scrape import scrape
from router.api.monitoring.status import status
from router.handoff.history import AttemptHistory, History, Observer
from router.placement.demand import Demand, Prefix, Usage
from router.service import Service
from router.settings import Settings
from router.telemetry.metrics import Metrics
from router.telemetry.observer import Telemetry
from router.telemetry.recent import MAX_RECENT

_REQUESTS = 32
_ROUNDS = 21
_RUNS = 5


def _service(engines: int, **settings: Any) -> Service:
    prefill, decode = ([f"{role}{n}={role}{n}:1" for n in range(engines // 2)] for role in ("p", "d"))
    return Service(Settings(prefill=prefill, decode=decode, engine_state_stale_secs=1e6, **settings))


def _publish(service: Service) -> None:
    state = EngineState(0.0, 3, 0, 0.4, 0, block_size=16, gpu_blocks_total=50_000, gpu_blocks_pinned=0)
    for engine in service.fleet:
        engine.health.probe_passed(time.monotonic())
    service.fleet.receive([(engine.name, state) for engine in service.fleet], time.monotonic())


def _serve(service: Service, observer: Observer, number: int, blocks: int) -> None:
    """One streamed request with a hand-off."""
    placer = service.placer
    prefix = Prefix([hash((number, n)) % 2**64 for n in range(blocks)], [64 * (n + 1) for n in range(blocks)])
    demand, usage = Demand(64 * blocks, prefix, 16, "model"), Usage(64 * blocks, 0, 16)
    history = History(f"request-{number}", "/v1/completions", time.monotonic(), demand=demand)
    placement = placer.place(demand, time.monotonic())
    assert placement is not None and placement.prefill is not None
    history.attempts.append(attempt := AttemptHistory(placement))
    observer.began(history)
    observer.placed(history, attempt)
    placer.sent(placement.prefill, time.monotonic())
    attempt.prefilled_at, attempt.prefill_usage = time.monotonic(), usage
    placer.prefilled(placement, time.monotonic(), usage)
    placer.sent(placement.decode, time.monotonic())
    attempt.first_token_at = time.monotonic()
    placer.finish(placement, time.monotonic(), usage)
    history.ended_at, history.outcome, history.status, history.usage = time.monotonic(), "ok", 200, usage
    observer.ended(history)


def _report_requests(engines: int, blocks: int, log: Path) -> None:
    service, numbers = _service(engines, decision_log=log), itertools.count()
    _publish(service)
    unlogged = Telemetry(service.settings.model_copy(update={"decision_log": None}), service.placer)
    for telemetry in (unlogged, service.telemetry) * MAX_RECENT:  # until each new decision replaces an old one
        _serve(service, telemetry, next(numbers), blocks)
    rounds = []
    for _ in range(_ROUNDS):
        costs_us = []
        for observer in (Observer(), unlogged, service.telemetry):
            started = time.thread_time()
            for _ in range(_REQUESTS):
                _serve(service, observer, next(numbers), blocks)
            costs_us.append((time.thread_time() - started) / _REQUESTS * 1e6)
        rounds.append((costs_us[0], costs_us[1] - costs_us[0], costs_us[2] - costs_us[0]))
    rest, plain, logged = map(statistics.median, zip(*rounds, strict=True))
    print(f"{engines:7}  {blocks:13}  {rest:9.0f}  {plain:9.0f}  {logged:19.0f}")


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
        _serve(service, service.telemetry, number, 4)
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
    print("µs of CPU for a request (medians)\nengines  prefix blocks  placement  telemetry  with --decision-log")
    with tempfile.TemporaryDirectory() as folder:
        for engines, blocks in ((4, 4), (4, 128), (1024, 4)):
            _report_requests(engines, blocks, Path(folder, "log"))
    for engines in (8, 1024):
        asyncio.run(_report_routes(engines))
    _report_library()


if __name__ == "__main__":
    main()

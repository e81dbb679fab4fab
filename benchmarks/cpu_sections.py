"""The measurements. Each takes a running rig, and yields figures under the names of the table's rows."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from statistics import median, quantiles

from benchmarks.cpu_client import TIMEOUT_S, Chats, at_rate, flat_out, open_streams
from benchmarks.cpu_rig import Rig
from router.errors import UsageError

Figures = AsyncIterator[tuple[str, float]]
Section = Callable[[Rig], Figures]

RATE = 200
LONG_PROMPTS = 200_000
LONG_PROMPT_BYTES = 16 << 10
LARGE_REQUESTS = 5


async def memory(rig: Rig) -> Figures:
    async with open_streams(rig.router.url, rig.engines.decode[0], 1000):
        await asyncio.sleep(rig.seconds / 4)
        yield "MB with 1,000 streams", rig.router.rss_mb()


async def events(rig: Rig) -> Figures:
    yield "µs for a relayed event", await _event_us(rig, 200)


async def latency(rig: Rig) -> Figures:
    direct = quantiles(await at_rate(rig.engines.decode[0], Chats(1024), RATE, rig.seconds / 2), n=100)
    cpu_s = rig.router.cpu_s()
    times_s = await at_rate(rig.router.url, Chats(1024), RATE, rig.seconds * 2.5)
    yield "µs for a 1 KB request, at 200/s", (rig.router.cpu_s() - cpu_s) / len(times_s) * 1e6
    # Less the direct median both times: the direct p99 is the machine's noise, and would only add its own.
    routed = quantiles(times_s, n=100)
    yield "ms added to the first token, p50", (routed[49] - direct[49]) * 1000
    yield "ms added to the first token, p99", (routed[98] - direct[49]) * 1000


async def requests(rig: Rig) -> Figures:
    for kilobytes in (1, 128):
        chats, cpu_s = Chats(kilobytes << 10), rig.router.cpu_s()
        count = await flat_out(rig.router.url, chats, seconds=rig.seconds)
        yield f"µs for a {kilobytes} KB request", (rig.router.cpu_s() - cpu_s) / count * 1e6


async def streams(rig: Rig) -> Figures:
    few, many = await _event_us(rig, 500), await _event_us(rig, 5000)
    yield "µs for an event, 500 streams", few
    yield "µs for an event, 5,000 streams", many
    yield "% more at 5,000 streams", (many / few - 1) * 100


async def large(rig: Rig) -> Figures:
    """The longest that an event of 100 other streams took from engine to client, while one large request was served."""
    delays_s: list[float] = []
    async with open_streams(rig.router.url, rig.engines.decode[0], 100) as clients:
        for client in clients:
            client.delays_s = delays_s
        for name, size, image in (
            ("1 KB", 1024, False),
            ("8 MB of text", 8 << 20, False),
            ("8 MB image", 8 << 20, True),
        ):
            chats, worst_s = Chats(size, image=image), []
            for _ in range(LARGE_REQUESTS):
                request = chats.next()
                await asyncio.sleep(0.05)
                delays_s.clear()
                await asyncio.to_thread(_send_blocking, rig.router.url, request)
                await asyncio.sleep(0.1)
                worst_s.append(max(delays_s))
            yield f"ms worst event delay, beside {name}", median(worst_s) * 1000


async def prompts(rig: Rig) -> Figures:
    chats, sizes_mb = Chats(LONG_PROMPT_BYTES), []
    for quarter in range(1, 5):
        await flat_out(rig.router.url, chats, count=LONG_PROMPTS // 4)
        sizes_mb.append(rig.router.rss_mb())
        yield f"MB after {quarter * LONG_PROMPTS // 4:,} prompts of 16 KB", sizes_mb[-1]
    yield "% more memory over the second half", (sizes_mb[3] / sizes_mb[1] - 1) * 100


async def _event_us(rig: Rig, count: int) -> float:
    async with open_streams(rig.router.url, rig.engines.decode[0], count) as clients:
        await asyncio.sleep(rig.seconds / 4)
        before, cpu_s = sum(client.events for client in clients), rig.router.cpu_s()
        await asyncio.sleep(rig.seconds)
        cpu_s = rig.router.cpu_s() - cpu_s
        relayed = sum(client.events for client in clients) - before
    await asyncio.sleep(rig.seconds / 4)  # the router closes the streams
    return cpu_s / relayed * 1e6


def _send_blocking(url: str, request: bytes) -> None:
    """From a thread, so that the streams' client isn't held up by the upload."""
    host, port = url.removeprefix("http://").split(":")
    deadline, answer = time.monotonic() + TIMEOUT_S, b""
    with socket.create_connection((host, int(port)), TIMEOUT_S) as connection:
        connection.sendall(request)
        while b"[DONE]" not in answer:
            answer += (data := connection.recv(65536))
            if not data or b" 200 " not in answer[:15] or time.monotonic() > deadline:
                raise UsageError(f"a large request failed: {answer[-300:]!r}")

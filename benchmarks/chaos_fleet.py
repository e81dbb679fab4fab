"""The chaos run's victims: simulated engines, each in a process of its own, and a Redis."""

import asyncio
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from random import SystemRandom

import aiohttp

from benchmarks.chaos_faults import LEASE_S, REDIS, Fault
from benchmarks.routers import ROOT, START_TIMEOUT_S, Engines
from router.errors import UsageError

POOLS = (("prefill-0", "prefill-1", "prefill-2"), ("decode-0", "decode-1", "decode-2"))
_ENGINE_FLAGS = f"--speed 5 --tokens-per-event 8 --lease {LEASE_S} --transfer-failure {LEASE_S / 6}".split()


class Victim:
    def __init__(self, command: Sequence[str], port: int) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._command = command
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, cwd=ROOT, stdout=subprocess.DEVNULL)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _is_listening(self.port):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise UsageError(f"{' '.join(self._command)} did not start")
            time.sleep(0.05)


class ChaosFleet:
    def __init__(self, victims: dict[str, Victim]) -> None:
        prefill, decode = ([victims[name].url for name in pool] for pool in POOLS)
        self.engines = Engines(prefill, decode, state_uri=f"redis://127.0.0.1:{victims[REDIS].port}/0")
        self._victims = victims
        self._earlier_lives: Counter[str] = Counter()

    async def suffer(self, fault: Fault, started_at: float, http: aiohttp.ClientSession) -> None:
        victim = self._victims[fault.target]
        await asyncio.sleep(started_at + fault.starts_s - time.monotonic())
        await asyncio.to_thread(victim.wait_until_listening)
        if fault.kind == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(started_at + fault.ends_s - time.monotonic())
            victim.process.send_signal(signal.SIGCONT)
            return
        if fault.target != REDIS:
            counters = await _counters(http, victim.url)
            self._earlier_lives.update({name: counters[name] for name in ("late_reads", "expired_leases")})
        victim.kill()
        await asyncio.sleep(started_at + fault.ends_s - time.monotonic())
        victim.start()

    async def counters(self, http: aiohttp.ClientSession) -> Counter[str]:
        """The engines' own, added up. Late reads and expired leases include those of engines since killed."""
        totals = self._earlier_lives.copy()
        for url in self.engines.urls:
            totals.update(await _counters(http, url))
        return totals


@contextmanager
def run_fleet() -> Iterator[ChaosFleet]:
    redis = shutil.which("redis-server")
    if redis is None:
        raise UsageError("the chaos run needs redis-server on PATH")
    ports = _ports()
    redis_port = next(ports)
    with ExitStack() as stack:
        victims: dict[str, Victim] = {}

        def start(name: str, port: int, *command: str) -> None:
            victims[name] = Victim([*command, "--port", str(port)], port)
            stack.callback(victims[name].kill)

        start(REDIS, redis_port, redis, "--bind", "127.0.0.1", "--save", "")
        for name in (*POOLS[0], *POOLS[1]):
            flags = ["--roles", name.partition("-")[0], "--side-port", str(next(ports)), *_ENGINE_FLAGS]
            flags += ["--state-uri", f"redis://127.0.0.1:{redis_port}/0"]
            start(name, next(ports), sys.executable, "-m", "router.simulation.server", *flags)
        for victim in victims.values():
            victim.wait_until_listening()
        yield ChaosFleet(victims)


async def _counters(http: aiohttp.ClientSession, url: str) -> dict[str, int]:
    async with http.get(f"{url}/simulation/counters", headers={"connection": "close"}) as reply:
        return dict(await reply.json())


def _ports() -> Iterator[int]:
    """Below the range for outgoing connections, one of which could otherwise take a dead engine's port."""
    for port in SystemRandom().sample(range(20_000, 29_000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0

"""A scenario's simulated engines, in a process of their own, and what their counters say."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx
import msgspec

from benchmarks.race_scenarios import Scenario
from benchmarks.routers import Engines, Running, run_server
from router.simulation.model import Counters

MODEL = "sim"
TOKENS_PER_EVENT = 16  # an event for each token would take both cores
STATE_PERIOD_S = 0.02


@contextmanager
def run_fleet(scenario: Scenario, seed: int, publish_state: bool) -> Iterator[tuple[Engines, Running]]:
    fleet = scenario.fleet
    roles = ["prefill"] * fleet.prefill + ["decode"] * fleet.decode + ["mixed"] * fleet.mixed
    with tempfile.TemporaryDirectory(prefix="fleet-") as folder:
        state_uri = Path(folder).as_uri() if publish_state else None
        settings = {
            "--model": MODEL,
            "--speed": scenario.speed,
            "--seed": seed,
            "--kv-tokens": fleet.kv_tokens,
            "--decode-kv-tokens": fleet.decode_kv_tokens,
            "--tokens-per-event": TOKENS_PER_EVENT,
            "--state-period": STATE_PERIOD_S,
            "--state-uri": state_uri,
        }
        command = [sys.executable, "-m", "router.simulation.server", "--roles", *roles]
        command += [f"{flag}={value}" for flag, value in settings.items() if value is not None]
        with run_server(command, "", lambda _, log: len(_urls(log, *roles)) == len(roles)) as running:
            prefill, decode, mixed = (_urls(running.log, role) for role in ("prefill", "decode", "mixed"))
            yield Engines(prefill, decode, mixed, state_uri), running


def read_counters(urls: Sequence[str]) -> list[Counters]:
    with httpx.Client(trust_env=False) as http:
        return [msgspec.json.decode(http.get(f"{url}/simulation/counters").content, type=Counters) for url in urls]


def _urls(log: Path, *roles: str) -> list[str]:
    lines = (line.partition(" ") for line in log.read_text().split("\n")[:-1])
    return [url for role, _, url in lines if role in roles]

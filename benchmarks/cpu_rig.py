"""A router in front of idle engines, and the checks that it did the whole job."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgspec

from benchmarks.cpu_engines import Legs
from benchmarks.routers import Engines, Running, check_feed, run_nginx, run_router, run_server, state_folder
from router.errors import UsageError

OURS, FLOOR = "pd-router", "nginx"
DEFAULT_PEERS = ("vllm-router", "smg")
ROUTERS = (OURS, "vllm-router", "vllm-router:round_robin", "smg", FLOOR)
ENGINES = 4


@dataclass(frozen=True)
class Rig:
    router: Running
    engines: Engines
    seconds: float  # the length of one measurement


@contextmanager
def idle_engines(count: int, publish: bool) -> Iterator[Engines]:
    """Half prefill, half decode."""
    with state_folder() as folder:
        uri = Path(folder).as_uri() if publish else None
        command = [sys.executable, "-m", "benchmarks.cpu_engines", str(count), uri or ""]
        with run_server(command, "", lambda _, log: log.read_text().count("http://") == count) as running:
            urls = running.log.read_text().split()
            yield Engines(urls[: count // 2], urls[count // 2 :], state_uri=uri)


@contextmanager
def run_rig(name: str, seconds: float, peers: Path | None) -> Iterator[Rig]:
    """The engines publish for every router, so that all share the machine with the same work."""
    program, _, policy = name.partition(":")
    with idle_engines(ENGINES, publish=True) as engines:
        flags = ["--policy", policy] if policy else []
        with run_nginx(engines.decode) if name == FLOOR else run_router(program, engines, flags, peers) as router:
            yield Rig(router, engines, seconds)
            if name == OURS:
                check_feed(router)
        legs = msgspec.json.decode(httpx.get(f"{engines.urls[0]}/legs", trust_env=False).content, type=Legs)
        if name != FLOOR and not legs.prefills == legs.handoffs > 0:
            raise UsageError(f"{name} did not hand every request over: {legs}")

"""What pd-router, vllm-router, smg and nginx cost in front of engines that do no work. Run it on an idle machine.

Side by side: memory, events, latency, requests. pd-router alone: streams, large, prompts, feed, decisions.
"""

import argparse
import asyncio
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvloop

from benchmarks import cpu_sections as sections
from benchmarks.cpu_client import Chats, flat_out
from benchmarks.cpu_decisions import decisions
from benchmarks.cpu_feed import feed
from benchmarks.cpu_rig import OURS, ROUTERS, Rig, run_rig
from benchmarks.cpu_sections import Section
from benchmarks.cpu_table import format_tables
from router.errors import UsageError
from router.simulation.replay import allow_many_connections
from router.simulation.workloads.options import bounded

# In this order on one process: memory comes before the requests that would fill a peer's prefix tree.
SIDE_BY_SIDE = (sections.memory, sections.events, sections.latency, sections.requests)
ALONE = (sections.streams, sections.large)
SECTIONS = [section.__name__ for section in (*SIDE_BY_SIDE, *ALONE, sections.prompts, feed, decisions)]
WARM_UP_REQUESTS = 200


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    allow_many_connections()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that the servers end too
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    status = 0
    for name, figures in _runs(args):
        try:
            for row, value in figures:
                print(f"{name}: {value:.2f} {row}", file=sys.stderr)
                samples[row][name].append(value)
        except (UsageError, OSError, asyncio.TimeoutError) as error:
            print(f"cpu: {name} FAILED: {str(error) or 'timed out'}", file=sys.stderr)
            status = 1
    print(format_tables(samples))
    return status


def _runs(args: argparse.Namespace) -> Iterator[tuple[str, Iterator[tuple[str, float]]]]:
    """Routers take turns within each round, so that a slow minute falls on all of them."""
    plan: list[tuple[str, Sequence[Section]]] = [(name, SIDE_BY_SIDE) for name in args.routers] * args.rounds
    if OURS in args.routers:
        plan += [*[(OURS, ALONE)] * args.rounds, (OURS, [sections.prompts])]
    for name, group in plan:
        if chosen := [section for section in group if section.__name__ in args.sections]:
            yield name, _run(name, chosen, args)
    if OURS in args.routers and "feed" in args.sections:
        yield OURS, feed(args.seconds, args.rounds)
    if OURS in args.routers and "decisions" in args.sections:
        yield OURS, decisions(args.rounds)


def _run(name: str, chosen: Sequence[Section], args: argparse.Namespace) -> Iterator[tuple[str, float]]:
    """Figures count only once the rig has checked the run."""
    with run_rig(name, args.seconds, args.peers) as rig:
        figures = uvloop.run(_measure(rig, chosen))
    yield from figures


async def _measure(rig: Rig, chosen: Sequence[Section]) -> list[tuple[str, float]]:
    await flat_out(rig.router.url, Chats(1024), count=WARM_UP_REQUESTS)
    return [figure for section in chosen async for figure in section(rig)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, metavar="DIR", help="holds vllm-router and smg (default: search PATH)")
    add("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    add("--rounds", type=bounded(int, 1), default=3, metavar="N", help="each on a new process (default: 3)")
    add("--seconds", type=bounded(float, 0.1), default=2.0, metavar="N", help="for one measurement (default: 2)")
    return parser


if __name__ == "__main__":
    sys.exit(main())

"""The CPU time of placement, from 4 engines to 1,024: python -m benchmarks.decision_cost

Each engine has a fresh record and about four open requests. All prompts open with one system prompt, and a third
continue an earlier one. The garbage collector is set as in the router.
"""

import argparse
import time
from collections import deque
from random import Random

from engine_state.record import EngineState
from router.fleet.fleet import Fleet
from router.fleet.spec import parse_spec
from router.placement.demand import Usage
from router.placement.offer import Rules
from router.placement.placer import Placement, Placer
from router.placement.policies import DEFAULT_POLICY, make_policy
from router.serve import tune_collector
from router.simulation.report import Spread, align
from router.simulation.trial import Split
from router.simulation.virtual_router import demand_of
from router.simulation.workloads.traffic import Turn, chain

CASES = [
    (Split(2, 2), 256),
    (Split(2, 2), 32_000),
    (Split(mixed=4), 256),
    (Split(8, 8), 4000),
    (Split(128, 128), 4000),
    (Split(mixed=256), 4000),
    (Split(512, 512), 4000),
    (Split(mixed=1024), 4000),
]
OPEN_PER_ENGINE = 4
REPORTS_EVERY = 10  # requests, as at 200 a second


def measure(split: Split, prompt_tokens: int, policy: str, requests: int) -> tuple[list[float], list[float]]:
    """Microseconds for each decision, and for each request's whole passage."""
    fleet, random, rules = Fleet(), Random(0), Rules(seed=0)
    for index, role in enumerate(split.roles):
        fleet.add(parse_spec(f"e{index}=e{index}", role)).health.probe_passed(0.0)
    placer = Placer(fleet, make_policy(policy, rules), rules)
    usage, open_requests = Usage(prompt_tokens, None, 100), deque[Placement]()
    warm_up = OPEN_PER_ENGINE * (split.decode + split.mixed)
    decisions, passages = [], []
    tune_collector()
    for number in range(warm_up + requests):
        now = number / 200
        if number % REPORTS_EVERY == 0:
            _report(fleet, now)
        opening = random.randrange(number + 1) if number % 3 == 0 else number
        parts = [(0, prompt_tokens // 6), (opening, prompt_tokens * 3 // 4), (-number, prompt_tokens)]
        demand = demand_of(Turn(chain(parts), 1), None)
        began = time.thread_time()
        placement = placer.place(demand, now, may_hold=True)
        decided = time.thread_time()
        assert placement is not None
        if placement.prefill is not None:
            placer.sent(placement.prefill, now - placement.prefill.booking.prefill_s)
            placer.prefilled(placement, now, usage)
        placer.sent(placement.decode, now)
        placer.first_token(placement, now)
        open_requests.append(placement)
        if number >= warm_up:
            placer.finish(open_requests.popleft(), now, usage)
            passages.append((time.thread_time() - began) * 1e6)
            decisions.append((decided - began) * 1e6)
    return decisions, passages


def _report(fleet: Fleet, now: float) -> None:
    for engine in fleet:
        ledger = engine.ledger
        state = EngineState(now, len(ledger.open), 0, 0.3, 0, block_size=16, gpu_blocks_total=25_000, prefills=())
        state.seen_requests, state.finished_requests = tuple(ledger.unacknowledged), tuple(ledger.ended)
        fleet.receive([(engine.name, state)], now)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default=DEFAULT_POLICY)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    rows = [["fleet", "prompt tokens", "decision µs p50", "p99", "whole request µs p50", "p99"]]
    for split, prompt_tokens in CASES:
        spreads = filter(None, map(Spread.of, measure(split, prompt_tokens, args.policy, args.requests)))
        rows.append([str(split), str(prompt_tokens), *[f"{us:.0f}" for s in spreads for us in (s.p50, s.p99)]])
    print(align(rows))


if __name__ == "__main__":
    main()

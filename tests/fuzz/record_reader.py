"""Fuzzes a record's way from the store's bytes to a placement. It needs atheris:

python -m tests.fuzz.record_reader -max_total_time=180
"""

import json
import math
import random
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["engine_state", "router"]):
    from engine_state.record import RecordError, encode
    from router.fleet.feed import parse_record
    from router.fleet.fleet import Fleet
    from router.fleet.spec import parse_spec
    from router.placement.demand import Demand, Prefix
    from router.placement.offer import Rules
    from router.placement.placer import NoEngineError, Placer
    from router.placement.policies import make_policy
    from tests.engine_state.helpers import record
    from tests.engine_state.test_record import FULL, assert_safe

EDGES = [
    *(None, True, [], {}, -1, 0, 1, 0.5, 5e-324, 1e308, 2**40, 2**63, math.nan),
    *("", "\ud800", "running", "shared", "prompt_end", "interval:1", "interval:²", "interval:" + "9" * 400),
    *("http://[::1]:1", "http://[", "a:1"),
]


def mutate(data, max_size, seed):
    """Most changes of a byte only break the JSON, so every other mutation changes a value instead."""
    rng = random.Random(seed)
    try:
        part = document = json.loads(data)
        key = rng.choice(list(document))
        while isinstance(part[key], list | dict) and part[key] and rng.random() < 0.8:
            part = part[key]
            key = rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
        part[key] = rng.choice(EDGES)
    except (ValueError, TypeError, LookupError, RecursionError):
        return atheris.Mutate(data, max_size)
    return json.dumps(document).encode()[:max_size] if seed % 2 else atheris.Mutate(data, max_size)


def route_by(state):
    fleet, rules = Fleet(), Rules()
    for name in ("a", "b"):
        fleet.add(parse_spec(f"{name}={name}:1", "mixed")).health.probe_passed(0.0)
    placer = Placer(fleet, make_policy("cost", rules, None, None), rules)
    for now in (1.0, 1.5, 100.0):
        fleet.receive([("a", state), ("untied", state)], now)
        fleet.tick(now)
        assert all(math.isfinite(n) and n >= 0 for n in astuple(fleet.get("a").load(now))[1:] if n is not None)
        try:
            placer.place(Demand(600, Prefix([1, 2], [256, 512])), now)
        except NoEngineError:
            raise AssertionError("one record took the other engine out too") from None


def one_input(data):
    assert_safe(data)
    try:
        state = parse_record(data)
    except RecordError:
        return
    route_by(state)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "full").write_bytes(encode(FULL))
        Path(folder, "least").write_bytes(record())
        atheris.Setup([*sys.argv, folder], one_input, custom_mutator=mutate)
        atheris.Fuzz()

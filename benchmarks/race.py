"""Race pd-router against vllm-router and smg over HTTP, each on a fresh simulated fleet.

Every run is saved in --results and not repeated, so a race can be stopped and resumed. Run it on an idle machine.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from benchmarks.race_entrants import OURS, Entrant, entrants
from benchmarks.race_run import describe_setup, run_once
from benchmarks.race_scenarios import SCENARIOS, Scenario
from benchmarks.race_table import Run, format_race
from router.errors import UsageError
from router.simulation.replay import allow_many_connections
from router.simulation.report import Objective
from router.simulation.workloads import build_workload
from router.simulation.workloads.options import bounded


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    allow_many_connections()
    try:
        for name in args.scenarios:
            scenario = SCENARIOS[name].faster(args.speed_scale)
            if not args.report_only:
                _race(scenario, args)
            saved = (_load(args.results, scenario, each, seed) for each in entrants(scenario) for seed in args.seeds)
            print(format_race(scenario, [run for run in saved if run], args.seeds), end="\n\n", flush=True)
    except UsageError as error:
        print(f"race: {error}", file=sys.stderr)
        return 2
    print(Objective().describe())
    return 0


def _race(scenario: Scenario, args: argparse.Namespace) -> None:
    patterns = args.entrants or [f"{OURS}:cost", *scenario.best_peers]
    chosen = [each for each in entrants(scenario) if any(fnmatchcase(each.name, pattern) for pattern in patterns)]
    if not chosen:
        raise UsageError(f"{scenario.name} has no such entrant: {', '.join(each.name for each in entrants(scenario))}")
    for seed in args.seeds:
        due = [each for each in chosen if args.again or not _load(args.results, scenario, each, seed)]
        if not due:
            continue
        workload = build_workload(scenario.spec(args.traces, seed))
        for entrant in due:
            run = run_once(scenario, entrant, workload, seed, args.peers)
            path = _path(args.results, scenario, entrant, seed)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_bytes(msgspec.json.format(msgspec.json.encode(run)))
            path.with_suffix(".part").replace(path)
            print(f"saved {path}", file=sys.stderr)


def _path(results: Path, scenario: Scenario, entrant: Entrant, seed: int) -> Path:
    return results / scenario.name / f"{entrant.program}.{entrant.label}.{seed}.json"


def _load(results: Path, scenario: Scenario, entrant: Entrant, seed: int) -> Run | None:
    """The saved run, unless there is none or its scenario or flags have changed since."""
    try:
        run = msgspec.json.decode(_path(results, scenario, entrant, seed).read_bytes(), type=Run)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return run if run.setup == describe_setup(scenario, entrant) else None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, required=True, metavar="DIR", help="holds the traces that race_scenarios.py names")
    add("--results", type=Path, required=True, metavar="DIR")
    add("--peers", type=Path, metavar="DIR", help="holds vllm-router and smg (default: search PATH)")
    add("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    add("--entrants", nargs="+", metavar="GLOB", help="such as 'smg:*' (default: pd-router and the best two peers)")
    add("--seeds", nargs="+", type=int, choices=range(6), default=[1, 2, 3])
    add("--speed-scale", type=bounded(float, 0.01), default=1.0, metavar="N", help="0.5 is half the speed and the CPU")
    add("--again", action="store_true", help="repeat the chosen entrants' saved runs")
    add("--report-only", action="store_true")
    return parser


if __name__ == "__main__":
    sys.exit(main())

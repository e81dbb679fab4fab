import json
from dataclasses import replace

import pytest

from router.errors import UsageError
from router.simulation.report import Objective
from router.simulation.simulate import main
from router.simulation.trial import FEEDS, Split, Trial
from router.simulation.virtual_run import VirtualRun
from router.simulation.workloads import WorkloadSpec, build_workload

CHAT = WorkloadSpec(workload="chat", limit=12, max_think_s=1, max_turns=3)


def summary(spec, trial):
    return VirtualRun(build_workload(spec), trial).run("run", Objective())


def test_it_runs_every_combination_and_writes_json(tmp_path, capsys):
    flags = "--workload unshared --limit 10 --policy cost random --split 1:2 3 --feed on off --json"
    assert main([*flags.split(), str(tmp_path / "out.json")]) == 0
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert len(runs) == 8 and all((run["requests"], run["errors"]) == (10, 0) for run in runs)
    out = capsys.readouterr().out
    assert "Simulated" in out and "cost, 1P:2D, feed on" in out and "random, 3 mixed, feed off" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--policy best", "no policy"), ("--kv-tokens 500", "doesn't fit"), ("--prefix-reuse some", "prompt_end")],
)
def test_a_bad_setting_says_why(flags, cause):
    with pytest.raises(UsageError, match=cause):
        main(["--limit", "3", *flags.split()])


@pytest.mark.parametrize("split", ["0:4", "4:", "four", "2000"])
def test_a_bad_split_is_refused(split, capsys):
    with pytest.raises(SystemExit):
        main(["--split", split])
    assert "expected 3:5" in capsys.readouterr().err


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(("split", "routers"), [(Split(2, 2), 1), (Split(mixed=3), 3)])
def test_every_request_is_answered_and_nothing_stays_booked_or_pinned(split, routers, feed):
    workload = build_workload(replace(CHAT, outside_every_s=1, outside_tokens=4000))
    run = VirtualRun(workload, Trial(split, feed=FEEDS[feed], routers=routers))
    result = run.run("run", Objective())
    assert (result.requests, result.errors) == (workload.requests, 0)
    assert not any(engine.ledger.open for router in run.routers for engine in router.fleet)
    assert all(engine.idle and not engine.leases.pinned_blocks for engine in run.engines.values())


def test_a_seed_repeats_its_run():
    trial = Trial(Split(2, 2), routers=2)
    assert summary(CHAT, trial) == summary(CHAT, trial) != summary(CHAT, replace(trial, seed=1))


def test_the_feed_steers_handoffs_around_outside_prefills():
    spec = WorkloadSpec(workload="unshared", limit=80, rate=4, outside_every_s=4)
    on, off = (summary(spec, Trial(Split(2, 3), feed=FEEDS[feed])).ttft_s.mean for feed in ("on", "off"))
    assert on < 0.8 * off

import argparse
import json

import pytest

from router.errors import UsageError
from router.simulation.report import Objective, Outcome, Report, add_report_options, summarize

OUTCOMES = [
    Outcome(0, 1000, 11, ttft_s=1.0, total_s=1.1, cached_tokens=500),
    Outcome(0, 1000, 11, ttft_s=3.0, total_s=3.1, cached_tokens=0),  # starts late
    Outcome(0, 10_000, 1, ttft_s=3.0, total_s=3.0),  # as late, but long enough to be allowed to
    Outcome(1, 1000, 11, ttft_s=1.0, total_s=2.0),  # streams slowly
    Outcome(1, 1000, 2, ttft_s=0.1, total_s=0.11, error="cut short"),
]


def report(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("--trace")
    add_report_options(parser)
    return Report.from_args(parser.parse_args(map(str, flags)))


def test_summary_counts_failures_as_misses_and_not_as_latency():
    summary = summarize("run", OUTCOMES, Objective())
    assert (summary.requests, summary.errors, summary.missed_frac, summary.cache_hit_frac) == (5, 1, 0.6, 0.25)
    assert (summary.ttft_s.mean, summary.ttft_s.p50, summary.ttft_s.p99) == (2, 2, 3)
    assert (summary.tpot_s.mean, summary.tpot_s.p95) == pytest.approx((0.04, 0.091))


def test_table_json_and_plot_hold_even_a_run_that_all_failed(tmp_path, capsys):
    output = report("--json", tmp_path / "r.json", "--plot", tmp_path / "r.svg", "--slo-tpot-ms", 200)
    runs = [summarize("good", OUTCOMES, output.objective, 4), summarize(r"$\bad$", OUTCOMES[-1:], output.objective)]
    output.write("Title", runs, seed=3)
    document = json.loads((tmp_path / "r.json").read_text())
    assert [run["missed_frac"] for run in document["runs"]] == [0.4, 1]
    assert (document["seed"], document["runs"][1]["ttft_s"]) == (3, None)
    assert "40.0%" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "r.svg").read_text()


def test_bad_destinations_are_refused_before_the_run(tmp_path):
    for flags, message in [
        (["--json", tmp_path / "missing" / "r.json"], "folder that exists"),
        (["--plot", tmp_path / "r.doc"], "ends in"),
        (["--json", tmp_path / "t.json", "--trace", tmp_path / "t.json"], "overwrite"),
    ]:
        with pytest.raises(UsageError, match=message):
            report(*flags)

import argparse
import json
from itertools import pairwise

import pytest

from router.errors import UsageError
from router.simulation.workloads import WorkloadSpec, add_workload_options, build_workload, workload_spec
from router.simulation.workloads.synthetic import SYNTHETIC


def build(*flags):
    parser = argparse.ArgumentParser()
    add_workload_options(parser)
    return build_workload(workload_spec(parser.parse_args(map(str, flags))))


def starts(workload):
    return [conversation.start_s for conversation in workload.conversations]


@pytest.fixture
def trace(tmp_path):
    rows = [(0, 100), (1000, 200), (1000, 5000), (4000, 300)]
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(json.dumps({"timestamp": t, "input_length": n, "output_length": 5}) for t, n in rows))
    return path


@pytest.mark.parametrize("name", SYNTHETIC)
def test_built_in_workloads_follow_their_seed(name):
    one, again, other = (build_workload(WorkloadSpec(workload=name, limit=20, seed=seed)) for seed in (1, 1, 2))
    assert one == again != other
    assert all(length > 0 for each in one.conversations for turn in each.turns for _, length in turn.spans())


def test_a_turn_extends_the_one_before_it():
    pairs = [pair for each in build("--workload", "agent", "--limit", 3).conversations for pair in pairwise(each.turns)]
    assert pairs
    for before, after in pairs:
        assert after.block_ids(16)[: before.prompt_tokens // 16] == before.block_ids(16)
        assert after.prompt_tokens > before.prompt_tokens + before.output_tokens


def test_rate_stretches_time_and_keeps_bursts(trace):
    assert starts(build("--trace", trace, "--rate-scale", 2)) == [0, 0.5, 0.5, 2]
    assert starts(build("--trace", trace, "--rate", 3)) == [0, 0.25, 0.25, 1]
    assert starts(build("--trace", trace, "--skip", 2, "--limit", 2)) == [0, 3]


def test_jitter_breaks_ties(trace):
    jittered = starts(build("--trace", trace, "--jitter-s", 0.5))
    assert 1 <= jittered[1] < jittered[2] <= 1.5


def test_requests_past_the_context_are_left_out_and_counted(trace):
    workload = build("--trace", trace, "--max-context", 1000)
    assert (workload.requests, workload.oversize_requests) == (3, 1)
    with pytest.raises(UsageError, match="--max-context 50"):
        build("--trace", trace, "--max-context", 50)


def test_turns_and_pauses_are_capped():
    conversations = build("--max-turns", 2, "--max-think-s", 1).conversations
    assert max(len(each.turns) for each in conversations) == 2
    assert max(turn.think_s for each in conversations for turn in each.turns) == 1


def test_outside_traffic_leaves_the_rest_unchanged(trace):
    workload = build("--trace", trace, "--jitter-s", 0.1, "--outside-every-s", 1.5, "--outside-tokens", 1000)
    assert [750 <= request.turn.prompt_tokens <= 1250 for request in workload.outside] == [True, True]
    assert workload.conversations == build("--trace", trace, "--jitter-s", 0.1).conversations


@pytest.mark.parametrize("flags", [("--rate", 0), ("--rate", "nan"), ("--limit", -1), ("--jitter-s", "inf")])
def test_senseless_numbers_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        build(*flags)
    assert f"argument {flags[0]}: expected" in capsys.readouterr().err

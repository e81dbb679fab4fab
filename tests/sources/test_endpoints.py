"""vLLM's page is a trimmed capture from 0.33.0. The others are written from those engines' source."""

import json
from pathlib import Path

import pytest

from engine_state.record import Tier
from router.sources.scrapes.sglang import SglangLoads
from router.sources.scrapes.trtllm import TrtllmMetrics
from router.sources.scrapes.vllm import VllmMetrics

PAGE = (Path(__file__).parent / "captures/vllm_metrics.txt").read_bytes()
LOAD = {"timestamp": 5.0, "num_running_reqs": 3, "num_waiting_reqs": 1, "token_usage": 0.26}
CACHE = {"usedNumBlocks": 30, "freeNumBlocks": 70, "maxNumBlocks": 100, "tokensPerBlock": 32}
ITERATION = {"numActiveRequests": 4, "numQueuedRequests": 2, "kvCacheStats": CACHE}


def read(endpoint, document, now=0.0):
    return endpoint.read(json.dumps(document).encode(), now)


def signals(state):
    return state.num_running, state.num_waiting, state.gpu_kv_used_frac, state.max_prefill_remaining


def gauges(rank, running, waiting, used):
    values = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": used}
    return "".join(f'vllm:{name}{{engine="{rank}",model_name="a}} b"}} {v}\n' for name, v in values.items()).encode()


def test_vllm_has_a_record_for_each_rank():
    reading = VllmMetrics().read(PAGE + gauges(1, 7.0, 2.0, "5e-01").rstrip(), 0.0)
    assert [signals(reading.ranks[rank]) for rank in (0, 1)] == [(0, 0, 0, 0), (7, 2, 0.5, 0)]
    assert (reading.ranks[0].block_size, reading.ranks[0].gpu_blocks_total, reading.malformed) == (32, 271, 0)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        (b"", b"", None),
        (b'mamba_cache_mode="none"', b'mamba_cache_mode="align"', "prompt_end"),
        (b'enable_prefix_caching="True"', b'enable_prefix_caching="False"', "none"),
    ],
)
def test_vllm_reveals_its_reuse_rule(old, new, rule):
    assert VllmMetrics().read(PAGE.replace(old, new), 0.0).ranks[0].prefix_reuse == rule


@pytest.mark.parametrize(
    "rest",
    [
        *(b'{engine="1"} %b' % value for value in (b"NaN", b"+Inf", b"-1", b"many", b"", b"9" * 400)),
        *(b'{engine="1" 1', b"{", b'{engine="x"} 1', b'{engine="\xff"} 1', b'{a="%b"} 1' % (b"x" * 9000)),
    ],
    ids=lambda rest: repr(rest[:20]),
)
def test_a_malformed_line_is_skipped_and_counted(rest):
    reading = VllmMetrics().read(b"vllm:num_requests_running%b\n%b" % (rest, PAGE), 0.0)
    assert (list(reading.ranks), reading.malformed) == ([0], 1)


def test_values_out_of_range_are_not_believed():
    reading = VllmMetrics().read(gauges(0, 1, 1, 40) + gauges(1, 1e30, 0, 0) + gauges(5000, 1, 1, 0), 0.0)
    assert ([signals(state) for state in reading.ranks.values()], reading.malformed) == ([(1, 1, None, 0)], 2)


def test_each_endpoint_knows_only_its_own_reply():
    bodies = (PAGE, json.dumps({"loads": [LOAD]}).encode(), b"[]", b"", b"<html>", b"sglang:token_usage 1", b"[" * 9999)
    for own, endpoint in enumerate((VllmMetrics(), SglangLoads(), TrtllmMetrics())):
        assert [n for n, body in enumerate(bodies) if endpoint.read(body, 0.0)] == [own]


def test_an_sglang_snapshot_ages_until_it_is_taken_again():
    endpoint = SglangLoads()
    load = LOAD | {"num_waiting_uncached_tokens": 9000, "max_total_num_tokens": 200_000}
    reading = read(endpoint, {"loads": [load, {"dp_rank": 1, "num_running_reqs": "x"}]}, 10.0)
    state = reading.ranks[0]
    assert (signals(state), state.pending_prefill_tokens, reading.malformed) == ((3, 1, 0.26, 0), 9000, 1)
    assert state.gpu_blocks_total * state.block_size == 200_000
    assert read(endpoint, {"loads": [load]}, 14.0).ranks[0].sample_age_s == 4
    assert read(endpoint, {"loads": [load | {"timestamp": 6.0}]}, 15.0).ranks[0].sample_age_s == 0


def test_trtllm_takes_levels_from_the_last_iteration_and_sums_the_counts():
    counts = {"iterReusedBlocks": 10, "iterConnectorReusedBlocks": 4, "iterMissedBlocks": 5}
    both_views = {"kvCacheIterationStatsByLifecycle": {"0": counts}, "kvCacheIterationStats": {"4096": counts}}
    last = ITERATION | both_views | {"numActiveRequests": 1}
    reading = read(TrtllmMetrics(), [ITERATION | both_views, 7, last, ITERATION | {"attentionDpRank": 1}])
    assert [signals(state) for state in reading.ranks.values()] == [(1, 2, 0.3, 0), (4, 2, 0.3, 0)]
    assert (reading.local_blocks, reading.connector_blocks, reading.missed_blocks, reading.malformed) == (12, 8, 10, 1)


def test_no_news_from_trtllm_is_not_idleness():
    assert read(TrtllmMetrics(), []).ranks == {}


def test_trtllms_cold_pool_is_in_bytes_with_its_evictable_blocks():
    blocks = {"secondaryMaxNumBlocks": 1000, "secondaryUsedNumBlocks": 10, "secondaryEvictableNumBlocks": 890}
    pools = {
        "kvCacheIterationStatsByPoolGroup": {
            "0": {"slotSize": [3200, 3200], "windowSizes": [4096]},
            "1": {"slotSize": [99_999], "windowSizes": []},
        },
        "kvCacheIterationStatsByColdPoolGroup": {"7": {"slotSize": [1600], "windowSizes": [4096], **blocks}},
        "kvCacheIterationStatsByLifecycle": {"1": {"kind": "ssm", "snapshotStats": {"iterSnapshotHits": 1}}},
        "kvCacheLevelTiers": ["gpu", "host"],
    }
    state = read(TrtllmMetrics(), [ITERATION | pools]).ranks[0]
    assert state.tiers == (Tier("host", 1_600_000, 1_440_000, 50.0),)
    assert (state.gpu_kv_used_frac, state.kv_bytes_per_token, state.prefix_reuse) == (0.3, 200, "prompt_end")
    older = read(TrtllmMetrics(), [ITERATION | {"kvCacheIterationStats": {"4096": blocks}}]).ranks[0]
    assert older.tiers == (Tier("host"),)

"""The model's shortcuts, caches and record."""

import ast
import random
from pathlib import Path

import pytest

import router
from router.errors import UsageError
from router.simulation.model import EngineConfig, TierConfig
from tests.simulation.model.bench import Bench


def busy_bench(seed, **config):
    draw, bench, requests = random.Random(seed), Bench(kv_tokens=12_000, **config), []
    for _ in range(40):
        requests.append(bench.submit(draw.randrange(100, 3000), draw.randrange(1, 600), draw.choice([None, "a", "b"])))
        bench.clock.run(bench.clock.now() + draw.expovariate(5))
    bench.clock.run()
    return bench, [bench.last_at[request] for request in requests]


@pytest.mark.parametrize("seed", range(3))
def test_runs_of_steps_give_what_single_steps_do(seed):
    (fast, fast_ends), (exact, exact_ends) = busy_bench(seed), busy_bench(seed, max_run_steps=1)
    assert fast_ends == pytest.approx(exact_ends, rel=0.02)
    assert exact.counters.preemptions and fast.counters.generated_tokens == exact.counters.generated_tokens
    assert fast.engine.idle and fast.engine.cache.free_blocks == fast.engine.config.blocks_total


def test_noise_follows_the_seed():
    def ends(seed):
        bench = Bench(noise=0.03, seed=seed)
        return bench.last_at[bench.serve(1000, 50)]

    assert ends(1) == ends(1) != ends(2)


def test_the_record_shows_a_prefill_throughout_its_step_and_takes_nothing_in():
    bench = Bench()
    long = bench.submit(20_000, 1)
    bench.clock.run(0.1)
    late = bench.submit(100, 1)
    bench.clock.run(0.4)
    state = bench.engine.state()
    assert (state.max_prefill_remaining, state.steps, state.sample_age_s) == (20_000, 0, pytest.approx(0.4))
    assert (state.seen_requests, state.num_waiting) == ((long.id,), 0)
    bench.clock.run(0.7)
    state = bench.engine.state()
    assert (state.max_prefill_remaining, state.pending_prefill_tokens) == (20_000 - 8192, 20_100 - 8192)
    assert (state.seen_requests, state.num_waiting) == ((long.id, late.id), 1)


def test_an_evicted_prefix_comes_back_from_a_tier():
    bench = Bench(kv_tokens=10_000, tiers=(TierConfig("host", 10**10),))
    cold = bench.serve(8000, 1, "a")
    bench.serve(9900, 1)
    sent_at = bench.clock.now()
    again = bench.serve(8010, 1, "a")
    assert again.cached_tokens == 8000 and bench.counters.tier_hit_tokens > 7800
    assert bench.first_at[again] - sent_at < bench.first_at[cold] / 10


@pytest.mark.parametrize(
    ("reuse", "shorter", "longer"), [("block", 2992, 4000), ("prompt_end", 0, 4000), ("interval:1024", 2048, 4000)]
)
def test_a_hybrid_model_resumes_only_where_it_saved_its_state(reuse, shorter, longer):
    bench = Bench(prefix_reuse=reuse)
    bench.serve(4001, 1, "a")
    assert [bench.serve(tokens, 1, "a").cached_tokens for tokens in (3000, 5000)] == [shorter, longer]


def test_bad_settings_and_requests_are_refused():
    with pytest.raises(UsageError, match="block_size"):
        EngineConfig(block_size=0)
    with pytest.raises(ValueError, match="longer than the context"):
        Bench(kv_tokens=1600).submit(1600, 1)


def test_the_model_and_the_policies_share_nothing():
    def imports(*folders):
        paths = [path for folder in folders for path in (Path(router.__file__).parent / folder).rglob("*.py")]
        nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
        return {".".join(node.module.split(".")[:2]) for node in nodes if isinstance(node, ast.ImportFrom)}

    assert not imports("simulation/model") & {"router.placement", "router.fleet"}
    assert "router.simulation" not in imports("placement", "fleet")

"""The model against published measurements, to within 10%.

The H20 figures are the agentic-kvc project's, of Qwen3-Coder-30B-A3B under vLLM 0.18.1 with 8,192-token chunks. The
H100 figures are of Llama-2-70B on 8 GPUs, published with Splitwise (Patel et al., ISCA 2024).

One published series is not reproduced: 8 streams beside the H20 prefills had a token every 32, 114, 388, 757 and
1,419 ms. That is more than one token for each chunk, which is all that vLLM's scheduler gives, so it seems to count
tokens from while the prompt was still being sent and tokenized. The model has no such stage, and its streams wait 1.6
to 2.2 times as long as those figures.
"""

import pytest

from router.simulation.model import H20_QWEN3_30B, H100_LLAMA2_70B
from tests.simulation.model.bench import Bench

H20_PREFILL_MS = {2048: 143, 8192: 583, 32768: 4520, 65536: 15615, 131072: 56991}
H100_PREFILL_MS = {512: 53, 1024: 78, 2048: 137, 4096: 390, 8192: 845}
H100_STEP_MS = {1: 29.8, 8: 32.5, 16: 34.2, 32: 38.6, 64: 50.2}
H20_STEP_MS = {batch: 5.6 + 0.26 * batch for batch in (1, 4, 8)}


def cases(h20, h100):
    tables = {H20_QWEN3_30B: h20, H100_LLAMA2_70B: h100}
    return [pytest.param(h, n, ms, id=f"{h.name}-{n}") for h, table in tables.items() for n, ms in table.items()]


def near(milliseconds):
    return pytest.approx(milliseconds / 1000, rel=0.1)


@pytest.mark.parametrize(("hardware", "tokens", "published_ms"), cases(H20_PREFILL_MS, H100_PREFILL_MS))
def test_cold_prefill(hardware, tokens, published_ms):
    bench = Bench(hardware=hardware)
    request = bench.submit(tokens, 1)
    bench.clock.run()
    assert bench.first_at[request] == near(published_ms)


@pytest.mark.parametrize(("hardware", "batch", "published_ms"), cases(H20_STEP_MS, H100_STEP_MS))
def test_decode_step(hardware, batch, published_ms):
    bench = Bench(hardware=hardware)
    first, *_ = [bench.submit(128, 129) for _ in range(batch)]
    bench.clock.run()
    assert (bench.last_at[first] - bench.first_at[first]) / 128 == near(published_ms)


@pytest.mark.parametrize(("busy", "bytes_per_s"), [(False, 9.7e9), (True, 3e9)])
def test_transfer(busy, bytes_per_s):
    bench = Bench()
    held = bench.submit(32768, 1, keep_kv=True)
    bench.clock.run(10)
    decode = Bench(clock=bench.clock)
    if busy:
        decode.submit(100, 5000)
    request = decode.submit(32768, 1, source=bench.engine.leases.source(held.id))
    bench.clock.run(20)
    assert decode.first_at[request] - 10 == near(1000 * 32768 * 98_304 / bytes_per_s)


def test_streams_get_one_token_for_each_chunk_of_a_prefill():
    bench = Bench(max_run_steps=1)
    streams = [bench.submit(256, 10_000) for _ in range(8)]
    bench.clock.run(1)
    prefill = bench.submit(65536, 1)
    bench.clock.run(1.05)
    before = [stream.generated_tokens for stream in streams]
    bench.clock.run(1 + H20_PREFILL_MS[65536] / 1000 * 0.9)
    assert not prefill.finished
    gained = {stream.generated_tokens - tokens for stream, tokens in zip(streams, before, strict=True)}
    assert gained == {prefill.computed_tokens // (8192 - 8)} == {7}

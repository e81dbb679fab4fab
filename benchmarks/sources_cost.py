"""What scraping and the exact index cost the router, in CPU time and memory: python -m benchmarks.sources_cost"""

import random
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import msgspec

from router.sources.events.batches import apply_batch
from router.sources.events.blocks import Blocks
from router.sources.events.tokens import PromptTokens
from router.sources.scrapes.vllm import VllmMetrics

BLOCK, TOKENS, PROMPTS = 16, 8192, 100
CAPTURE = Path(__file__).parents[1] / "tests/sources/captures/vllm_metrics.txt"


def cpu_us(work: Callable[[], object], times: int = 20) -> float:
    started = time.thread_time()
    for _ in range(times):
        work()
    return 1e6 * (time.thread_time() - started) / times


def stored(ids: list[int]) -> bytes:
    hashes = [random.getrandbits(64) for _ in range(len(ids) // BLOCK)]
    event = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": ids, "block_size": BLOCK}
    return msgspec.msgpack.encode([0.0, [{"type": "BlockStored", "extra_keys": [None] * len(hashes), **event}]])


def filled(batches: list[bytes]) -> Blocks:
    blocks = Blocks()
    assert not sum(apply_batch(batch, blocks) for batch in batches)
    return blocks


def main() -> None:
    histograms = b'vllm:request_latency_seconds_bucket{engine="0",le="1.0",model_name="m"} 1.0\n' * 800
    page, endpoint = CAPTURE.read_bytes() + histograms, VllmMetrics()
    endpoint.read(page, 0.0)
    print(f"read a {len(page) // 1000} KB /metrics page:      {cpu_us(lambda: endpoint.read(page, 0.0)):6.0f} us")

    prompts = [random.choices(range(100_000), k=TOKENS) for _ in range(PROMPTS)]
    batches, ids = [stored(prompt) for prompt in prompts], prompts[0]
    print(f"store {TOKENS} tokens from events:   {cpu_us(lambda: filled(batches), 3) / PROMPTS:6.0f} us")
    print(f"hash a prompt of {TOKENS} tokens:    {cpu_us(lambda: PromptTokens(ids).keys(BLOCK, None)):6.0f} us")
    tracemalloc.start()
    blocks = filled(batches)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    keys = PromptTokens(ids).keys(BLOCK, None)
    print(f"match it where it is all cached: {cpu_us(lambda: blocks.depths(keys)):6.0f} us")
    print(f"memory for a block of {BLOCK} tokens:  {held_bytes / len(blocks):5.0f} bytes")


if __name__ == "__main__":
    main()

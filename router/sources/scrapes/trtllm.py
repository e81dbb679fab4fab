"""TensorRT-LLM's /metrics: a JSON array with a record for each iteration since it was last read.

Its Prometheus page isn't used. Those gauges move mainly when a request ends, and give no sizes in bytes.
"""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from engine_state.record import MAX_SIZE, EngineState, Tier
from router.errors import MALFORMED
from router.sources.scrapes.base import Reading

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)]


class _Cache(msgspec.Struct, rename="camel"):
    used_num_blocks: _Count = 0
    free_num_blocks: _Count | None = None
    max_num_blocks: _Count = 0
    tokens_per_block: _Count = 0


class _Group(msgspec.Struct, rename="camel"):
    """Any of the groupings: by pool, by window or by lifecycle."""

    slot_size: list[_Count] = []
    window_sizes: list[int] | None = None  # empty for a pool of SSM states, which don't grow with the prompt
    secondary_max_num_blocks: _Count = 0
    secondary_used_num_blocks: _Count = 0
    secondary_evictable_num_blocks: _Count = 0
    iter_reused_blocks: _Count = 0
    iter_connector_reused_blocks: _Count = 0  # a part of the reused ones
    iter_missed_blocks: _Count = 0
    kind: str = "attention"


class _Iteration(msgspec.Struct, rename="camel"):
    num_active_requests: _Count
    num_queued_requests: _Count = 0
    attention_dp_rank: _Count = 0
    max_num_active_requests: _Count | None = None
    kv_cache_stats: _Cache | None = None
    kv_cache_level_tiers: list[str] = []
    by_window: dict[str, _Group] = msgspec.field(default={}, name="kvCacheIterationStats")
    by_lifecycle: dict[str, _Group] = msgspec.field(default={}, name="kvCacheIterationStatsByLifecycle")
    hot_pools: dict[str, _Group] = msgspec.field(default={}, name="kvCacheIterationStatsByPoolGroup")
    cold_pools: dict[str, _Group] = msgspec.field(default={}, name="kvCacheIterationStatsByColdPoolGroup")


class TrtllmMetrics:
    path = "/metrics"

    def __init__(self) -> None:
        self._has_ssm = False  # an iteration lists only the lifecycles that it used

    def read(self, body: bytes, now: float) -> Reading | None:
        try:
            entries = msgspec.json.decode(body, type=list[msgspec.Raw])
        except MALFORMED:
            return None
        reading, latest = Reading(), {}
        for entry in entries:
            try:
                iteration = msgspec.json.decode(entry, type=_Iteration)
            except MALFORMED:
                reading.malformed += 1
                continue
            latest[iteration.attention_dp_rank] = iteration
            for group in (iteration.by_lifecycle or iteration.by_window).values():
                self._has_ssm |= group.kind == "ssm"
                reading.local_blocks += max(group.iter_reused_blocks - group.iter_connector_reused_blocks, 0)
                reading.connector_blocks += group.iter_connector_reused_blocks
                reading.missed_blocks += group.iter_missed_blocks
        for iteration in latest.values():
            reading.add(self._state(iteration, now))
        return reading

    def _state(self, iteration: _Iteration, now: float) -> EngineState:
        cache = iteration.kv_cache_stats or _Cache()
        return EngineState(
            ts=now,
            num_running=iteration.num_active_requests,
            num_waiting=iteration.num_queued_requests,
            gpu_kv_used_frac=cache.used_num_blocks / cache.max_num_blocks if cache.max_num_blocks else None,
            max_prefill_remaining=0,
            dp_rank=iteration.attention_dp_rank,
            block_size=cache.tokens_per_block,
            gpu_blocks_total=cache.max_num_blocks,
            gpu_blocks_free=cache.free_num_blocks,
            kv_bytes_per_token=_bytes_per_token(iteration.hot_pools.values(), cache),
            max_running=iteration.max_num_active_requests,
            prefix_reuse="prompt_end" if self._has_ssm else None,
            tiers=_cold_tier(iteration, cache),
        )


def _bytes_per_token(pools: Iterable[_Group], cache: _Cache) -> float | None:
    block_bytes = sum(sum(pool.slot_size) for pool in pools if pool.window_sizes != [])
    return block_bytes / cache.tokens_per_block if block_bytes and cache.tokens_per_block else None


def _cold_tier(iteration: _Iteration, cache: _Cache) -> tuple[Tier, ...] | None:
    """The engine adds all its cold levels together, so they take the name of the slowest."""
    name = "disk" if "disk" in iteration.kv_cache_level_tiers else "host"
    if not iteration.cold_pools:  # the older cache manager counts cold blocks by window, and gives no sizes
        return (Tier(name),) if any(group.secondary_max_num_blocks for group in iteration.by_window.values()) else None
    capacity_bytes = used_bytes = 0
    for pool in iteration.cold_pools.values():
        held_blocks = pool.secondary_used_num_blocks + pool.secondary_evictable_num_blocks
        capacity_bytes += pool.secondary_max_num_blocks * sum(pool.slot_size)
        used_bytes += min(held_blocks, pool.secondary_max_num_blocks) * sum(pool.slot_size)
    if not capacity_bytes:
        return (Tier(name),)
    return (Tier(name, capacity_bytes, used_bytes, _bytes_per_token(iteration.cold_pools.values(), cache)),)

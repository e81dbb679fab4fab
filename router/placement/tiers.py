"""Caches below GPU memory: how much they hold, and what a hit in one is worth."""

from collections.abc import Mapping
from dataclasses import dataclass

from router.fleet.engine import Engine

GPU, SHARED = "gpu", "shared"

Depths = Mapping[str, int]
"""For each tier ("gpu", "host", "disk", "shared"), how many of the prompt's leading tokens can be had with it."""

_BYTES_PER_S = {"host": 25e9, SHARED: 5e9, "disk": 3e9}
_UNKNOWN_BYTES_PER_TOKEN = 131_072
_UNKNOWN_TIER_TOKENS = 2_000_000


@dataclass(slots=True)
class Hit:
    tokens: int = 0
    cold_tokens: int = 0  # those of them that have to be reloaded first
    reload_s: float = 0.0


MISS = Hit()


def tier_tokens(engine: Engine) -> dict[str, float]:
    """The capacity of each cold tier that the engine reports."""
    state = engine.described
    if state is None or not state.tiers:
        return {}
    return {
        tier.name: _UNKNOWN_TIER_TOKENS
        if tier.capacity_bytes is None
        else tier.capacity_bytes / _bytes_per_token(engine, tier.name)
        for tier in state.tiers
        if tier.name in _BYTES_PER_S
    }


def priced(engine: Engine, depths: Depths) -> Hit:
    """Each tier supplies what the faster ones lack."""
    if len(depths) == 1 and GPU in depths:
        return Hit(depths[GPU])
    tokens = hot_tokens = depths.get(GPU, 0)
    reload_s = 0.0
    for tier, bytes_per_s in _BYTES_PER_S.items():
        if tier in depths and depths[tier] > tokens:
            reload_s += (depths[tier] - tokens) * _bytes_per_token(engine, tier) / bytes_per_s
            tokens = depths[tier]
    return Hit(tokens, tokens - hot_tokens, reload_s)


def _bytes_per_token(engine: Engine, name: str) -> float:
    """Cold pages may be stored at another size than the GPU's."""
    if (state := engine.described) is None:
        return _UNKNOWN_BYTES_PER_TOKEN
    stored = next((tier.bytes_per_token for tier in state.tiers or () if tier.name == name), None)
    return stored or state.kv_bytes_per_token or _UNKNOWN_BYTES_PER_TOKEN

"""What an operator would set when starting an engine."""

import re
from dataclasses import dataclass

from router.errors import UsageError
from router.simulation.model.hardware import H20_QWEN3_30B, Hardware
from router.simulation.model.tiers import TierConfig


@dataclass(frozen=True, slots=True)
class EngineConfig:
    hardware: Hardware = H20_QWEN3_30B
    role: str = "mixed"  # only published: with NIXL any engine takes either leg
    model: str = "sim"
    kv_tokens: int | None = None  # the hardware's pool by default
    block_size: int = 16
    max_model_len: int = 262_144
    max_step_tokens: int = 8192
    max_running: int = 256
    kv_connector: str | None = "NixlConnector"
    lease_s: float = 30.0
    prefix_reuse: str = "block"  # or, for hybrid models, "prompt_end" or "interval:<tokens>"
    tiers: tuple[TierConfig, ...] = ()  # this engine's own, fastest first
    noise: float = 0.03  # standard deviation of the logarithm of a duration
    seed: int = 0
    max_run_steps: int = 128  # decode steps simulated at once, and so the most tokens reported together

    def __post_init__(self) -> None:
        for name in ("block_size", "max_step_tokens", "max_running", "lease_s", "max_run_steps", "context_tokens"):
            if not getattr(self, name) > 0:
                raise UsageError(f"an engine's {name} must be above 0, not {getattr(self, name)}")
        if not re.fullmatch(r"block|prompt_end|interval:[1-9]\d*", self.prefix_reuse):
            raise UsageError(f"prefix reuse is block, prompt_end or interval:<tokens>, not {self.prefix_reuse!r}")

    @property
    def blocks_total(self) -> int:
        return (self.hardware.kv_tokens if self.kv_tokens is None else self.kv_tokens) // self.block_size

    @property
    def context_tokens(self) -> int:
        """The longest prompt plus answer. As in vLLM, one request always fits in the pool."""
        return min(self.max_model_len, self.blocks_total * self.block_size)

"""What one scheduler says about itself. P2_ENGINE_STATE.md describes each field."""

from dataclasses import dataclass

FORMAT_VERSION = 1
MAX_LISTED = 64


@dataclass(slots=True)
class Prefill:
    id: str = ""
    phase: str = "running"  # or "waiting", or "receiving" while its KV is still to come from another engine
    prompt_tokens: int = 0
    computed_tokens: int = 0


@dataclass(slots=True)
class Tier:
    """A cache below GPU memory."""

    name: str  # "host", "disk" or "shared"
    capacity_bytes: int | None = None
    used_bytes: int | None = None  # evictable blocks included
    bytes_per_token: float | None = None


@dataclass(slots=True)
class EngineState:
    """Only `ts` and the four signals are required. None means that the publisher doesn't say."""

    ts: float
    num_running: int
    num_waiting: int
    gpu_kv_used_frac: float | None
    max_prefill_remaining: int

    seq: int | None = None
    format_version: int = FORMAT_VERSION
    engine_id: str | None = None
    boot_id: str | None = None
    url: str | None = None
    role: str | None = None
    model: str | None = None
    dp_rank: int | None = None
    dp_size: int | None = None
    dp_lockstep: bool | None = None

    steps: int | None = None
    sample_age_s: float | None = None

    block_size: int | None = None
    gpu_blocks_total: int | None = None
    gpu_blocks_free: int | None = None
    gpu_blocks_pinned: int | None = None
    kv_bytes_per_token: float | None = None
    max_running: int | None = None
    max_step_tokens: int | None = None
    preemptions: int | None = None

    pending_prefill_tokens: int | None = None
    num_prefilling: int | None = None
    ongoing_decode_tokens: int | None = None
    prefills: tuple[Prefill, ...] | None = None
    seen_requests: tuple[str, ...] | None = None
    finished_requests: tuple[str, ...] | None = None

    kv_connector: str | None = None
    kv_lease_s: float | None = None
    prefix_reuse: str | None = None  # "block", "prompt_end" or "interval:<tokens>"
    tiers: tuple[Tier, ...] | None = None

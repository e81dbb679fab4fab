"""An engine's totals since it started."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    steps: int = 0
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    local_hit_tokens: int = 0
    tier_hit_tokens: int = 0
    transferred_tokens: int = 0
    prefilled_tokens: int = 0  # recomputation after preemption included
    generated_tokens: int = 0
    transfers: int = 0  # reads that this engine made, right or wrong
    failed_transfers: int = 0
    wrong_reads: int = 0  # those of them that brought the wrong KV
    late_reads: int = 0  # reads from this engine after the lease had expired or been spent
    expired_leases: int = 0

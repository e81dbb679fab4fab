"""SGLang's /v1/loads: snapshots in shared memory, taken after each prefill batch, when idle and every few decodes."""

import msgspec

from engine_state.record import EngineState
from router.errors import MALFORMED
from router.sources.scrapes.base import MAX_RANKS, Reading


class _Load(msgspec.Struct):
    num_running_reqs: int
    num_waiting_reqs: int
    dp_rank: int = 0
    timestamp: float | None = None
    token_usage: float | None = None
    num_waiting_uncached_tokens: int | None = None
    max_total_num_tokens: int | None = None
    max_running_requests: int | None = None


class _Reply(msgspec.Struct):
    loads: list[msgspec.Raw]


class SglangLoads:
    path = "/v1/loads?include=core"

    def __init__(self) -> None:
        self._first_seen: dict[tuple[int, float | None], float] = {}  # by rank and timestamp

    def read(self, body: bytes, now: float) -> Reading | None:
        try:
            entries = msgspec.json.decode(body, type=_Reply).loads
        except MALFORMED:
            return None
        reading, before, self._first_seen = Reading(), self._first_seen, {}
        for entry in entries[:MAX_RANKS]:
            try:
                load = msgspec.json.decode(entry, type=_Load)
            except MALFORMED:
                reading.malformed += 1
                continue
            snapshot = load.dp_rank, load.timestamp
            seen_at = self._first_seen[snapshot] = before.get(snapshot, now) if load.timestamp else now
            reading.add(_state(load, now, now - seen_at))
        return reading


def _state(load: _Load, now: float, age_s: float) -> EngineState:
    return EngineState(
        ts=now,
        num_running=load.num_running_reqs,
        num_waiting=load.num_waiting_reqs,
        gpu_kv_used_frac=load.token_usage,
        max_prefill_remaining=0,
        dp_rank=load.dp_rank,
        sample_age_s=age_s,
        block_size=1,
        gpu_blocks_total=load.max_total_num_tokens,
        max_running=load.max_running_requests,
        pending_prefill_tokens=load.num_waiting_uncached_tokens,
    )

"""The state record of a simulated engine: sampled between steps, repeated as a heartbeat inside them."""

from collections import deque
from dataclasses import dataclass, fields
from operator import attrgetter

from engine_state.record import MAX_LISTED, EngineState, Prefill
from router.simulation.model.cache import KvCache
from router.simulation.model.config import EngineConfig
from router.simulation.model.counters import Counters
from router.simulation.model.scheduler import Batch, Scheduler

RECENT_S = 2.0
_values = attrgetter(*(field.name for field in fields(EngineState)))


@dataclass(slots=True)
class Run:
    """Equal steps in a row, with the same batch."""

    batch: Batch
    started_at: float
    step_s: float
    steps: int

    def steps_done(self, now: float) -> int:
        """Never all of them: the last one is over only when the engine says so."""
        return max(0, min(self.steps - 1, int((now - self.started_at) / self.step_s)))


class RecentIds:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, str]] = deque(maxlen=MAX_LISTED)

    def add(self, now: float, request_id: str) -> None:
        self._entries.append((now, request_id))

    def listed(self, now: float) -> tuple[str, ...]:
        while self._entries and self._entries[0][0] < now - RECENT_S:
            self._entries.popleft()
        return tuple([request_id for _, request_id in self._entries])


class Reporter:
    def __init__(
        self, config: EngineConfig, engine_id: str, boot_id: str, scheduler: Scheduler, cache: KvCache, totals: Counters
    ) -> None:
        self._scheduler = scheduler
        self._cache = cache
        self._totals = totals
        self._block_size = config.block_size
        self._blocks_total = config.blocks_total
        self._seq = 0
        self.seen = RecentIds()
        self.finished = RecentIds()
        self._latest: tuple[EngineState, Run | None] = (_constants(config, engine_id, boot_id), None)

    def sample(self, now: float, run: Run | None, pinned_blocks: int) -> None:
        state, scheduler = EngineState(*_values(self._latest[0])), self._scheduler
        state.num_running = len(scheduler.running)
        state.num_waiting = scheduler.num_waiting
        state.steps = self._totals.steps
        state.preemptions = self._totals.preemptions
        state.gpu_blocks_pinned = pinned_blocks
        state.seen_requests = self.seen.listed(now)
        state.finished_requests = self.finished.listed(now)
        if self._cache.tiers:
            state.tiers = tuple(tier.describe() for tier in self._cache.tiers)
        self._set_free_blocks(state, self._cache.free_blocks)
        self._set_work(state)
        self._latest = (state, run)

    def state(self, now: float) -> EngineState:
        """Safe from another thread: it reads one sample, which is never changed."""
        sample, run = self._latest
        state = EngineState(*_values(sample))
        state.ts = now
        state.seq = self._seq = self._seq + 1
        if run is not None:
            steps = run.steps_done(now)
            state.sample_age_s = max(0.0, now - run.started_at - steps * run.step_s)
            if steps:
                tokens = steps * state.num_running
                state.steps = (sample.steps or 0) + steps
                state.ongoing_decode_tokens = (sample.ongoing_decode_tokens or 0) + tokens
                self._set_free_blocks(state, max(0, (sample.gpu_blocks_free or 0) - tokens // self._block_size))
        return state

    def _set_free_blocks(self, state: EngineState, free_blocks: int) -> None:
        state.gpu_blocks_free = free_blocks
        state.gpu_kv_used_frac = 1 - free_blocks / self._blocks_total

    def _set_work(self, state: EngineState) -> None:
        prefills = []
        decode_tokens = pending_tokens = largest = 0
        for request in self._scheduler.running:
            tokens = request.tokens
            remaining = tokens - request.computed_tokens
            if remaining > 1 or not request.generated_tokens:
                prefills.append(Prefill(request.id, "running", tokens, request.computed_tokens))
                pending_tokens += remaining
                largest = max(largest, remaining)
            else:
                decode_tokens += tokens
        state.num_prefilling = len(prefills)
        for request in (*self._scheduler.holding, *self._scheduler.waiting):
            receiving = request.source is not None
            if not receiving:
                pending_tokens += request.tokens - request.computed_tokens
            if len(prefills) < MAX_LISTED:
                phase = "receiving" if receiving else "waiting"
                prefills.append(Prefill(request.id, phase, request.tokens, request.computed_tokens))
        state.prefills = tuple(prefills[:MAX_LISTED])
        state.max_prefill_remaining = largest
        state.pending_prefill_tokens = pending_tokens
        state.ongoing_decode_tokens = decode_tokens


def _constants(config: EngineConfig, engine_id: str, boot_id: str) -> EngineState:
    return EngineState(
        ts=0.0,
        num_running=0,
        num_waiting=0,
        gpu_kv_used_frac=0.0,
        max_prefill_remaining=0,
        engine_id=engine_id,
        boot_id=boot_id,
        role=config.role,
        model=config.model,
        dp_rank=0,
        dp_size=1,
        sample_age_s=0.0,
        block_size=config.block_size,
        gpu_blocks_total=config.blocks_total,
        kv_bytes_per_token=config.hardware.kv_bytes_per_token,
        max_running=config.max_running,
        max_step_tokens=config.max_step_tokens,
        kv_connector=config.kv_connector,
        kv_lease_s=config.lease_s if config.kv_connector else None,
        prefix_reuse=config.prefix_reuse,
    )

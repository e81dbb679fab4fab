"""Fills one step, by the rules of vLLM's first-come-first-served scheduler.

1. Running requests take the step's tokens first, oldest first. One that finds no block preempts the newest.
2. Others are looked at only if tokens and run slots are left and nobody was preempted: first those that hold blocks for
   a load, then the queue. So a transfer doesn't even start before a long prefill's last chunk.
3. A request enters only if its whole sequence fits, and nobody passes one that doesn't.
"""

from collections import deque
from dataclasses import dataclass, field

from router.simulation.model.cache import Hit, KvCache
from router.simulation.model.config import EngineConfig
from router.simulation.model.counters import Counters
from router.simulation.model.request import Request


@dataclass(slots=True)
class Load:
    """KV to be fetched from the request's source, or else from the tiers."""

    request: Request
    tokens: int
    reload_s: float


@dataclass(slots=True)
class Batch:
    budget_tokens: int
    chunks: list[tuple[Request, int]] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    preempted: bool = False


class Scheduler:
    def __init__(self, config: EngineConfig, cache: KvCache, counters: Counters) -> None:
        self._config = config
        self._cache = cache
        self._counters = counters
        self.running: list[Request] = []
        self.holding: list[Request] = []  # their KV is on its way, or has just come
        self.waiting: deque[Request] = deque()

    @property
    def num_waiting(self) -> int:
        return len(self.waiting) + len(self.holding)

    def schedule(self) -> Batch:
        batch = Batch(self._config.max_step_tokens)
        for request in self.running:  # preemption shortens the list from its end
            tokens = min(request.tokens - request.computed_tokens, batch.budget_tokens)
            if not tokens or not self._make_room(request, tokens, batch):
                break
            self._add_chunk(request, tokens, batch)
        if not batch.preempted and (self.holding or self.waiting):
            self._admit(batch)
        return batch

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.holding, self.waiting):
            if request in queue:
                queue.remove(request)
                return

    def _make_room(self, request: Request, tokens: int, batch: Batch) -> bool:
        while not self._cache.grow(request, request.computed_tokens + tokens):
            victim = self.running.pop()
            self._cache.publish(victim, victim.computed_tokens)
            self._cache.free(victim)
            victim.computed_tokens = 0
            victim.preemptions += 1
            self._counters.preemptions += 1
            self.waiting.appendleft(victim)
            batch.preempted = True
            if victim is request:
                return False
        return True

    def _add_chunk(self, request: Request, tokens: int, batch: Batch) -> None:
        if tokens > 1 or not request.generated_tokens:
            self._cache.publish(request, request.computed_tokens + tokens)
        batch.chunks.append((request, tokens))
        batch.budget_tokens -= tokens

    def _has_room(self, batch: Batch) -> bool:
        return batch.budget_tokens > 0 and len(self.running) < self._config.max_running

    def _admit(self, batch: Batch) -> None:
        for request in [request for request in self.holding if not request.loading]:
            if not self._has_room(batch) or self._missing_blocks(request) > self._cache.free_blocks:
                return
            self.holding.remove(request)
            self._start(request, batch)
        while self.waiting and self._has_room(batch) and self._admit_next(batch):
            self.waiting.popleft()

    def _admit_next(self, batch: Batch) -> bool:
        request, cache, block_size = self.waiting[0], self._cache, self._config.block_size
        hit = cache.lookup(request)
        local_tokens = hit.gpu_blocks * block_size
        load_tokens = request.prompt_tokens - local_tokens if request.source else hit.tier_blocks * block_size
        available = cache.free_blocks - hit.idle_blocks + hit.gpu_blocks
        if cache.blocks_for(request.tokens) > available:
            return False
        if load_tokens and cache.blocks_for(local_tokens + load_tokens) > available - self._promised_blocks():
            return False
        cache.take(request, hit)
        self._count_hit(request, hit)
        request.computed_tokens = local_tokens
        if load_tokens:
            cache.grow(request, local_tokens + load_tokens)
            request.loading = True
            self.holding.append(request)
            batch.loads.append(Load(request, load_tokens, hit.reload_s))
        else:
            self._start(request, batch)
        return True

    def _start(self, request: Request, batch: Batch) -> None:
        tokens = min(request.tokens - request.computed_tokens, batch.budget_tokens)
        self._cache.grow(request, request.computed_tokens + tokens)
        self.running.append(request)
        self._add_chunk(request, tokens, batch)

    def _missing_blocks(self, request: Request) -> int:
        return max(0, self._cache.blocks_for(request.tokens) - request.blocks)

    def _promised_blocks(self) -> int:
        """What unfinished prefills still need. A load can't be preempted, so it must leave them that."""
        return sum(map(self._missing_blocks, self.holding + self.running))

    def _count_hit(self, request: Request, hit: Hit) -> None:
        if request.cached_tokens is None:
            block_size = self._config.block_size
            request.cached_tokens = (hit.gpu_blocks + hit.tier_blocks) * block_size
            self._counters.prompt_tokens += request.prompt_tokens
            self._counters.local_hit_tokens += hit.gpu_blocks * block_size
            self._counters.tier_hit_tokens += hit.tier_blocks * block_size

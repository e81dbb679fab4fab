"""The pool of KV blocks, and the prefix cache that lives in it.

A block is blank, held by requests, or idle: free, but still findable until its room is needed. A request that
computes or receives a block while another holds it keeps a copy of its own, as in vLLM; but only one copy of a block
can be found, where vLLM may find either.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from router.simulation.model.config import EngineConfig
from router.simulation.model.request import Request
from router.simulation.model.tiers import TierStore


@dataclass(slots=True)
class Hit:
    gpu_blocks: int
    idle_blocks: int  # those of them that count as free until taken
    tier_blocks: int = 0
    reload_s: float = 0.0


class KvCache:
    def __init__(self, config: EngineConfig, tiers: Sequence[TierStore]) -> None:
        self.tiers = tiers
        self._block_size = config.block_size
        self._hybrid = config.prefix_reuse != "block"
        interval_tokens = int(config.prefix_reuse.partition(":")[2] or 0)
        self._interval_blocks = self.blocks_for(interval_tokens) if self._hybrid else 1
        self._blank = config.blocks_total
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._snapshots: set[int] = set()
        self._corrupt: set[int] = set()  # wrong KV is cached like any other, and spoils whoever reuses it

    @property
    def free_blocks(self) -> int:
        return self._blank + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def lookup(self, request: Request) -> Hit:
        """The longest reusable prefix. The last token is always computed, to sample from."""
        hashes = request.block_hashes[: (request.tokens - 1) // self._block_size]
        holders, idle = self._holders, self._idle
        matched = 0
        for block in hashes:
            if block not in holders and block not in idle:
                break
            matched += 1
        stores = self._stores_of(hashes[matched:]) if self.tiers and request.source is None else []
        end = matched + len(stores)
        while self._hybrid and end and not self._has_snapshot(hashes[end - 1]):
            end -= 1
        gpu_blocks = min(matched, end)
        stores = stores[: end - gpu_blocks]
        reload_s = sum(tier.reload_s(stores.count(tier)) for tier in self.tiers if tier in stores)
        return Hit(gpu_blocks, sum(map(idle.__contains__, hashes[:gpu_blocks])), len(stores), reload_s)

    def take(self, request: Request, hit: Hit) -> None:
        hashes = request.block_hashes[: hit.gpu_blocks]
        for block in hashes:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)
        request.blocks = request.hashed_blocks = hit.gpu_blocks
        request.corrupt = bool(self._corrupt) and not self._corrupt.isdisjoint(hashes)

    def grow(self, request: Request, tokens: int) -> bool:
        """Gives the request room for `tokens` in all, unless the pool is short."""
        needed = -(-tokens // self._block_size) - request.blocks
        if needed <= 0:
            return True
        if needed > self.free_blocks:
            return False
        while self._blank < needed:
            evicted, _ = self._idle.popitem(last=False)
            self._snapshots.discard(evicted)
            self._corrupt.discard(evicted)
            self._blank += 1
        self._blank -= needed
        request.blocks += needed
        return True

    def publish(self, request: Request, tokens: int) -> None:
        """Lets others find the full blocks among the request's first `tokens`."""
        end = min(tokens // self._block_size, len(request.block_hashes))
        holders = self._holders
        for index in range(request.hashed_blocks, end):
            block = request.block_hashes[index]
            if block in holders:
                request.copies.add(block)
                continue
            if block in self._idle:
                del self._idle[block]
                self._blank += 1
            elif request.corrupt:
                self._corrupt.add(block)
            holders[block] = 1
            if self._hybrid and self._saves_state(request, index + 1):
                self._snapshots.add(block)
        if end > request.hashed_blocks:
            request.hashed_blocks = end

    def write_through(self, request: Request) -> None:
        """Copies to the tiers, from the end, so that a prefix outlives what follows it."""
        for tier in () if request.corrupt else self.tiers:
            for block in reversed(request.block_hashes[: request.hashed_blocks]):
                tier.put(block, block in self._snapshots)

    def free(self, request: Request) -> None:
        holders, shared = self._holders, request.block_hashes[: request.hashed_blocks]
        if request.copies:
            shared = [block for block in shared if block not in request.copies]
            request.copies.clear()
        for block in reversed(shared):
            if holders[block] == 1:
                del holders[block]
                self._idle[block] = None
            else:
                holders[block] -= 1
        self._blank += request.blocks - len(shared)
        request.blocks = request.hashed_blocks = 0

    def _saves_state(self, request: Request, blocks: int) -> bool:
        at_prompt_end = blocks == (request.prompt_tokens - 1) // self._block_size
        return at_prompt_end or (self._interval_blocks > 0 and blocks % self._interval_blocks == 0)

    def _has_snapshot(self, block: int) -> bool:
        return block in self._snapshots or any(tier.blocks.get(block) for tier in self.tiers)

    def _stores_of(self, hashes: Sequence[int]) -> list[TierStore]:
        """The fastest tier that has each block, up to the first block that none has."""
        stores = []
        for block in hashes:
            store = next((tier for tier in self.tiers if block in tier.blocks), None)
            if store is None:
                break
            stores.append(store)
        return stores

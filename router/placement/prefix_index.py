"""Which engine probably holds which prefixes: a copy of each engine's LRU order, kept from what it was sent."""

from collections import OrderedDict
from collections.abc import Iterable

from router.fleet.engine import Engine
from router.placement.demand import Prefix

_UNKNOWN_CAPACITY_TOKENS = 500_000


class PrefixIndex:
    def __init__(self, max_blocks: int = 500_000) -> None:
        self._max_blocks = max_blocks
        self._blocks = 0
        self._caches: dict[Engine, _Cache] = {}

    def __len__(self) -> int:
        return self._blocks

    def match(self, prefix: Prefix, engines: Iterable[Engine]) -> dict[Engine, int]:
        """Cached tokens, for those of the engines that have any."""
        found = {}
        for engine in engines:
            cache = self._caches.get(engine)
            if cache is not None and (depth := cache.depth(prefix)):
                found[engine] = prefix.ends[depth - 1]
        return found

    def insert(self, engine: Engine, prefix: Prefix) -> None:
        cache = self._caches.get(engine) or self._caches.setdefault(engine, _Cache())
        self._blocks -= len(cache.tokens_by_key)
        cache.touch(prefix)
        cache.trim(engine.capacity_tokens or _UNKNOWN_CAPACITY_TOKENS, self._max_blocks // len(self._caches))
        self._blocks += len(cache.tokens_by_key)

    def forget(self, engine: Engine) -> None:
        if cache := self._caches.pop(engine, None):
            self._blocks -= len(cache.tokens_by_key)


class _Cache:
    def __init__(self) -> None:
        self.tokens_by_key: OrderedDict[int, int] = OrderedDict()
        self.tokens = 0

    def depth(self, prefix: Prefix) -> int:
        """A block is never evicted before those that follow it, so the end of the match can be bisected."""
        low, high = 0, len(prefix.keys)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if prefix.keys[middle] in self.tokens_by_key else (low, middle)
        return low

    def touch(self, prefix: Prefix) -> None:
        blocks, ends = self.tokens_by_key, prefix.ends
        for i in reversed(range(len(prefix.keys))):
            key = prefix.keys[i]
            if key in blocks:
                blocks.move_to_end(key)
            else:
                blocks[key] = size = ends[i] - (ends[i - 1] if i else 0)
                self.tokens += size

    def trim(self, max_tokens: int, max_blocks: int) -> None:
        while self.tokens > max_tokens or len(self.tokens_by_key) > max_blocks:
            self.tokens -= self.tokens_by_key.popitem(last=False)[1]

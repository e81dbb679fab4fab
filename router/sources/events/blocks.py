"""The blocks that one scheduler holds, as its events tell.

An engine's hashes are opaque. Each block also gets a key of our own, a hash of its tokens seeded with its parent's key,
which can be worked out from a prompt too.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice

from xxhash import xxh3_64_intdigest

from router.placement.tiers import GPU, SHARED, Depths

TOKEN_BYTES = 4
_FASTEST_FIRST = (GPU, "host", SHARED, "disk")


@dataclass(slots=True)
class Stored:
    hashes: Sequence[Hashable]
    parent: Hashable | None
    tokens: bytes  # packed, up to the first block that holds media; empty if the blocks were announced before
    block_size: int
    root: int  # the key that a block with no parent follows
    tier: str = GPU
    group: int = 0
    snapshot: bool = False  # the group keeps states at some positions only: SSM layers, or a sliding window


def root_key(adapter: str | None, salt: str | None) -> int:
    return xxh3_64_intdigest(repr((adapter or None, salt or None)).encode())


def chain(tokens: bytes, block_size: int, key: int) -> list[int]:
    """The keys of the whole blocks."""
    size = block_size * TOKEN_BYTES
    return [key := xxh3_64_intdigest(tokens[end - size : end], key) for end in range(size, len(tokens) + 1, size)]


class Blocks:
    def __init__(self) -> None:
        self.block_size = 0
        self.whole = False  # no event was missed since the cache was last empty
        self._keys: dict[Hashable, int] = {}
        self._hashes: dict[int, Hashable] = {}
        self._copies: dict[tuple[int, str], dict[Hashable, int]] = {}  # by group and tier
        self._snapshot_groups: set[int] = set()

    def __len__(self) -> int:
        return sum(map(len, self._copies.values()))

    def clear(self, *, whole: bool) -> None:
        """`whole` if the cache itself is empty, and not just our knowledge of it."""
        self.whole = whole
        self._keys, self._hashes, self._copies = {}, {}, {}

    def store(self, event: Stored) -> None:
        copies = self._copies.setdefault((event.group, event.tier), {})
        for block in event.hashes:
            copies[block] = copies.get(block, 0) + 1
        if event.snapshot:
            self._snapshot_groups.add(event.group)
        elif event.tokens:
            self._name(event)

    def remove(self, hashes: Sequence[Hashable], tier: str | None, group: int = 0) -> None:
        """A tier of None is every tier."""
        for (each_group, each_tier), copies in self._copies.items():
            if each_group == group and tier in (None, each_tier):
                for block in hashes:
                    if (left := copies.pop(block, 1) - 1) > 0:
                        copies[block] = left
        gone = set(hashes)
        for copies in self._copies.values():
            gone = {block for block in gone if block not in copies}
        for block in gone:
            if (key := self._keys.pop(block, None)) is not None and self._hashes.get(key) == block:
                del self._hashes[key]

    def move(self, block: Hashable, old_tier: str, new_tier: str) -> None:
        if old_tier != new_tier and self._copies.get((0, old_tier), {}).pop(block, 0):
            self._copies.setdefault((0, new_tier), {})[block] = 1

    def depths(self, keys: Sequence[int]) -> Depths | None:
        """None if the events can't tell: the prompt's first block may be older than the first event that was seen."""
        hashes = []
        for key in keys:
            if (block := self._hashes.get(key)) is None:
                break
            hashes.append(block)
        if not hashes:
            return {} if self.whole else None
        depths: dict[str, int] = {}
        prefixes: list[dict[Hashable, int]] = []
        snapshots: dict[int, list[dict[Hashable, int]]] = {group: [] for group in self._snapshot_groups}
        held = best = 0
        for tier in _FASTEST_FIRST:
            if found := [(group, copies) for (group, name), copies in self._copies.items() if name == tier]:
                for group, copies in found:
                    snapshots.get(group, prefixes).append(copies)
                held = _extended(hashes, held, prefixes)
                if (usable := _last_snapshot(hashes, held, list(snapshots.values()))) > best:
                    best, depths[tier] = usable, usable * self.block_size
        return depths

    def _name(self, event: Stored) -> None:
        key = event.root if event.parent is None else self._keys.get(event.parent)
        if key is None:
            return
        if event.tier == GPU:
            self.block_size = max(self.block_size, event.block_size)  # a sequence's last block may be short
        keys = chain(event.tokens, event.block_size, key)
        for block, key in zip(event.hashes, keys, strict=False):
            self._keys[block], self._hashes[key] = key, block


def _extended(hashes: list[Hashable], start: int, tiers: list[dict[Hashable, int]]) -> int:
    for position, block in enumerate(islice(hashes, start, None), start):
        for copies in tiers:
            if block in copies:
                break
        else:
            return position
    return len(hashes)


def _last_snapshot(hashes: list[Hashable], held: int, groups: list[list[dict[Hashable, int]]]) -> int:
    """A hybrid model resumes only where each of its snapshot groups has a state."""
    while held and not all(any(hashes[held - 1] in copies for copies in tiers) for tiers in groups):
        held -= 1
    return held

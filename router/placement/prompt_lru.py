"""A prefix cache's contents, as whole prompts in order of use.

Each block belongs to the latest prompt that used it, so a prompt owns a run of its last blocks, and a lookup hops from
one owner to the next. That takes one dictionary entry for a prompt, not one for each block.
"""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from router.placement.demand import Prefix

T = TypeVar("T")

_RUN_BYTES = 520
_BLOCK_BYTES = 17


@dataclass(slots=True, eq=False)
class Run(Generic[T]):
    keys: "array[int]"
    ends: "array[int]"
    start: int  # token positions
    end: int  # past the last block's end, by what didn't fill a block
    tag: T
    whole: bool = True  # nothing was evicted from it, so `end` is where a prompt ended


class PromptLru(Generic[T]):
    def __init__(self) -> None:
        self.tokens = 0
        self.bytes = 0
        self.by_first_key: dict[int, Run[T]] = {}
        self._order: OrderedDict[Run[T], None] = OrderedDict()

    def __iter__(self) -> Iterator[Run[T]]:
        """Oldest first."""
        return iter(self._order)

    def path(self, keys: Sequence[int]) -> list[tuple[Run[T], int]]:
        """The runs that hold a prompt's leading blocks, each with how many it holds."""
        path, depth, left = [], 0, len(keys)
        while left and (run := self.by_first_key.get(keys[depth])):
            own, low, high = run.keys, 1, len(run.keys)
            if high > left:
                high = left
            middle = high - 1
            while low < high:
                low, high = (middle + 1, high) if own[middle] == keys[depth + middle] else (low, middle)
                middle = (low + high) // 2
            path.append((run, low))
            depth, left = depth + low, left - low
        return path

    def insert(self, prefix: Prefix, tokens: int, tag: T) -> None:
        if not prefix.keys:
            return
        for run, shared in self.path(prefix.keys):
            self._count(run, -1)
            del self.by_first_key[run.keys[0]]
            if shared == len(run.keys):
                del self._order[run]
                continue
            run.start = run.ends[shared - 1]
            run.keys, run.ends = run.keys[shared:], run.ends[shared:]
            self.by_first_key[run.keys[0]] = run
            self._count(run, +1)
        run = Run(array("Q", prefix.keys), array("Q", prefix.ends), 0, max(tokens, prefix.ends[-1]), tag)
        self.by_first_key[run.keys[0]] = run
        self._order[run] = None
        self._count(run, +1)

    def trim(self, max_tokens: float) -> None:
        """Evicts as engines do: the oldest prompt first, from its end."""
        while (excess := self.tokens - max_tokens) > 0:
            run = next(iter(self._order))
            kept = bisect_right(run.ends, run.end - excess)
            if kept:
                self._count(run, -1)
                run.keys, run.ends, run.end, run.whole = run.keys[:kept], run.ends[:kept], run.ends[kept - 1], False
                self._count(run, +1)
            else:
                self.drop_oldest()

    def drop_oldest(self) -> None:
        run, _ = self._order.popitem(last=False)
        del self.by_first_key[run.keys[0]]
        self._count(run, -1)

    def _count(self, run: Run[T], sign: int) -> None:
        self.tokens += sign * (run.end - run.start)
        self.bytes += sign * (_RUN_BYTES + _BLOCK_BYTES * len(run.keys))

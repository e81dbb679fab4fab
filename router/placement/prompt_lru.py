"""A prefix cache's contents, as whole prompts in order of use.

Each block belongs to the latest prompt that used it, so a prompt owns a run of its last blocks, and a lookup hops from
one owner to the next. That takes one dictionary entry for a prompt, not one for each block.
"""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import eq, indexOf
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
        path = []
        while keys and (run := self.by_first_key.get(keys[0])) is not None:
            path.append((run, shared := _shared(run.keys, keys)))
            keys = keys[shared:]
        return path

    def reach(self, prefix: Prefix) -> tuple[int, int]:
        """The tokens of the leading blocks that are held, and where the last whole prompt among them ended.

        A prompt that has all of an earlier one's blocks is taken to continue it, so that one's last tokens count too.
        """
        keys, depth, prompt_end = prefix.keys, 0, 0
        while (run := self.by_first_key.get(keys[depth])) is not None:
            own = run.keys
            depth += (shared := _shared(own, keys[depth:] if depth else keys))
            if shared == len(own) and run.whole:
                prompt_end = prefix.ends[depth - 1] + run.end - run.ends[-1]
            if depth == len(keys):
                break
        return prefix.ends[depth - 1] if depth else 0, prompt_end

    def insert(self, prefix: Prefix, tokens: int, tag: T) -> None:
        keys, ends, by_first_key = prefix.keys, prefix.ends, self.by_first_key
        if not keys:
            return
        rest = keys
        while rest and (run := by_first_key.pop(rest[0], None)) is not None:
            shared = _shared(run.keys, rest)
            rest = rest[shared:]
            if shared == len(run.keys):
                del self._order[run]
                self._count(run, -1)
                continue
            self.tokens -= run.ends[shared - 1] - run.start
            self.bytes -= _BLOCK_BYTES * shared
            run.start, run.keys, run.ends = run.ends[shared - 1], run.keys[shared:], run.ends[shared:]
            by_first_key[run.keys[0]] = run
        run = Run(array("Q", keys), array("Q", ends), 0, tokens if tokens > ends[-1] else ends[-1], tag)
        by_first_key[keys[0]] = run
        self._order[run] = None
        self.tokens += run.end
        self.bytes += _RUN_BYTES + _BLOCK_BYTES * len(keys)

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


def _shared(own: Sequence[int], keys: Sequence[int]) -> int:
    """How many leading keys two chains have in common. Where they agree, they agree on all before."""
    last = (len(own) if len(own) < len(keys) else len(keys)) - 1
    return last + 1 if own[last] == keys[last] else indexOf(map(eq, own, keys), False)

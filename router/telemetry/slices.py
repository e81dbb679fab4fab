"""Long work on the event loop, done in slices so that streams keep flowing."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_S = 0.001


async def gather_slowly(items: Iterable[T]) -> list[T]:
    """Like `list`. The fleet may change between two items, so `items` must walk a copy of it."""
    gathered = []
    due = time.monotonic() + _SLICE_S
    for item in items:
        gathered.append(item)
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _SLICE_S
    return gathered

"""Picks a few series out of a Prometheus text page. Nearly all of a page is histograms, which are never parsed."""

import math
from collections.abc import Iterator
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from router.sources.scrapes.base import MAX_RANKS

_MAX_LINE_BYTES = 8192


class MetricsPage:
    def __init__(self, body: bytes) -> None:
        self.malformed = 0
        self._text = b"\n%b\n" % body

    def samples(self, name: str) -> Iterator[Sample]:
        text, opening, end = self._text, b"\n" + name.encode(), 0
        for _ in range(4 * MAX_RANKS):  # longer names that start alike are met too
            if (start := text.find(opening, end)) < 0:
                return
            end = text.find(b"\n", start + 1)
            if text[start + len(opening)] not in b"{ \t":
                continue
            if end - start <= _MAX_LINE_BYTES and (sample := _parsed(text[start + 1 : end])):
                yield sample
            else:
                self.malformed += 1


@lru_cache(maxsize=1024)  # most lines are the same from one scrape to the next
def _parsed(line: bytes) -> Sample | None:
    try:
        (sample,) = (each for family in text_string_to_metric_families(line.decode()) for each in family.samples)
        return sample if math.isfinite(sample.value) and sample.value >= 0 else None
    except (ValueError, IndexError, OverflowError):
        return None

"""An engine's load at one moment: the same quantities whatever their source."""

from dataclasses import dataclass
from typing import Literal

Source = Literal["feed", "scrape", "ledger"]


@dataclass(slots=True)
class Load:
    source: Source
    running: int = 0
    waiting: int = 0
    kv_used_frac: float | None = None  # None where the engine's capacity was never reported
    max_prefill_remaining: int = 0
    pending_prefill_tokens: int = 0
    prefill_backlog_s: float = 0.0
    ongoing_tokens: int = 0  # the contexts of the requests that are, or will be, decoding here
    age_s: float | None = None  # of the record behind it
    at: float = 0.0
    streams: int = 0  # requests that are, or will be, decoding here
    promised_tokens: int = 0  # decode legs that wait for their prefill: they hold no KV yet, and may still move
    handoff_late_s: float = 0.0  # how long the oldest hand-off has been without its first token, past the usual
    foreign_prefill_tokens: int = 0  # the pending tokens that no booking explains

    @property
    def requests(self) -> int:
        return self.running + self.waiting

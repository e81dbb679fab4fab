"""What the sources count. Each counter has a few fixed keys."""

from collections import Counter


class Counts:
    def __init__(self) -> None:
        self.scrapes: Counter[str] = Counter()  # ok, failed
        self.malformed: Counter[str] = Counter()  # scrape, kv_events
        self.prompt_blocks: Counter[str] = Counter()  # local, connector, missed
        self.batches: Counter[str] = Counter()  # live, replay
        self.forgotten: Counter[str] = Counter()  # gap, restart, disconnect, full
        self.tokenized: Counter[str] = Counter()  # ok, failed, late, skipped

"""Reads what a plugin has published, as a router would."""

import time
from pathlib import Path

from engine_state.record import decode


def listed(record):
    return [(prefill.id, prefill.phase, prefill.prompt_tokens, prefill.computed_tokens) for prefill in record.prefills]


class Records:
    def __init__(self, folder):
        self._folder = Path(folder)

    def latest(self):
        return next((decode(path.read_bytes()) for path in self._folder.glob("*.json")), None)

    def until(self, condition):
        deadline = time.monotonic() + 30
        while not ((record := self.latest()) and condition(record)):
            assert time.monotonic() < deadline, f"still {record}"
            time.sleep(0.002)
        return record

    def fresh(self):
        """A record sampled after this call began."""
        seq = self.until(bool).seq
        return self.until(lambda record: record.seq > seq + 1)

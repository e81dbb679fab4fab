"""Fuzzes the event scanner, and all that reads an engine's events. The first byte says how the stream is cut up.

pip install atheris && python -m tests.fuzz.event_scanner -max_total_time=180
"""

import re

from tests.fuzz.driver import fuzz

SEEDS = [
    b'\x03data: {"choices":[]}\n\n: ping\n\ndata: {"usage":{"prompt_tokens":3,"completion_tokens":1,'
    b'"prompt_tokens_details":{"cached_tokens":2}}}\n\ndata: [DONE]\n\n',
    b'\x00event: error\r\ndata: {"error":{"code":500}}\r\n\r\ndata: a\ndata: b\n\n\n',
    b'\x10event: response.completed\ndata: {"response":{"usage":{"input_tokens":5,"output_tokens":2}}}\n\ndata: {',
]


def check(data):
    from router.handoff.replies import error_status, usage_of, with_cached_tokens
    from router.transport.events import EventScanner, events_in

    size, stream, scanner = sum(data[:1]) % 40 + 1, data[1:], EventScanner()
    blocks = [scanner.feed(stream[start : start + size]) for start in range(0, len(stream), size)]
    whole = b"".join(blocks)
    assert whole + scanner.tail == stream
    assert not re.search(rb"\n\r?\n", scanner.tail), "a whole event is being held back"
    assert all(block.endswith((b"\n\n", b"\n\r\n")) for block in blocks if block)
    events = [event for block in blocks for event in events_in(block)]
    assert events == list(events_in(whole))
    for event in events:
        assert error_status(event.data, event.name) in (None, *range(400, 600))
        usage, edited = usage_of(event.data), usage_of(with_cached_tokens(7, event.data))
        assert (usage.output_tokens or 0) >= 0
        assert usage.prompt_tokens is None or usage.output_tokens == edited.output_tokens


if __name__ == "__main__":
    fuzz(check, SEEDS)

"""What vLLM's replies have in common."""

from typing import Any

import msgspec

VERSION = "0.33.0"
FINGERPRINT = f"vllm-{VERSION}-simulated"
DONE = b"data: [DONE]\n\n"
Json = dict[str, Any]


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event(msgspec.json.encode({"type": kind, **fields})))


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }

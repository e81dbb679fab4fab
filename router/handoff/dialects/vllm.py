"""What vLLM's point-to-point connectors have in common."""

import msgspec

_NO_SUCH_MODEL = "pd-router-release"


def refused_body(parameters: object) -> bytes:
    """vLLM has no route that releases a hand-off, but it frees the blocks of one that it refuses."""
    refused = {"model": _NO_SUCH_MODEL, "prompt": "x", "max_tokens": 1, "kv_transfer_params": parameters}
    return msgspec.json.encode(refused)

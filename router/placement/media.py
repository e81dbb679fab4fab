"""Takes inline images, sound and files out of a prompt's JSON, so that base64 isn't costed as text.

The text is sampled, not searched. What falls between two samples is under 1 KB, or 3% of the text before it.
"""

import re

from xxhash import xxh3_64_digest

from router.placement.demand import BYTES_PER_TOKEN

MEDIA_TOKENS = 1024  # for each item, whatever its size

_SHORTEST_STRIDE = 1024
_BASE64 = re.compile(rb"[A-Za-z0-9+/\\]{64}")
_DATA_KEY = re.compile(rb'(data|_embeds)"\s*:\s*$')


def without_media(raw: bytes) -> bytes:
    """Each item becomes a filler that is made from its digest. Returns `raw` itself if there is none."""
    parts = []
    copied_to = text_bytes = 0
    position = stride = _SHORTEST_STRIDE
    while position < len(raw):
        if _BASE64.match(raw, position):
            start, end = raw.rfind(b'"', 0, position), raw.find(b'"', position)
            if start < 0 or end < 0:
                break
            if raw.startswith(b"data:", start + 1) or _DATA_KEY.search(raw, max(start - 32, 0), start):
                filler = xxh3_64_digest(memoryview(raw)[start:end]) * (MEDIA_TOKENS * BYTES_PER_TOKEN // 8)
                parts += [raw[copied_to:start], filler]
                copied_to = end
            position = end
        position += stride
        text_bytes += stride
        stride = max(_SHORTEST_STRIDE, text_bytes // 32)
    return b"".join([*parts, raw[copied_to:]]) if parts else raw

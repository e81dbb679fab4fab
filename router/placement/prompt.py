"""Sizes a prompt and hashes its prefix from the request's JSON, with no tokenizer."""

from collections.abc import Iterator, Mapping

import msgspec
from xxhash import xxh3_64_intdigest

from router.placement.demand import Demand, Prefix, Usage

_SMALLEST_BLOCK_BYTES = 256


class PromptReader:
    def read(self, fields: Mapping[str, msgspec.Raw], model: str | None) -> Demand:
        """`fields` is any JSON object. Only the engine validates a prompt, so this never raises."""
        text = b"".join(fields.get(name, b"") for name in ("tools", "system", "messages", "prompt", "input"))
        view, key = memoryview(text), xxh3_64_intdigest((model or "").encode() + fields.get("cache_salt", b""))
        keys, ends = [], []
        for start, end in _blocks(len(text)):
            key = xxh3_64_intdigest(view[start:end], key)
            keys.append(key)
            ends.append(end // 4)
        return Demand(len(text) // 4 + 1, Prefix(keys, ends), model=model, text_bytes=len(text))

    def learn(self, demand: Demand, usage: Usage) -> None:
        """Takes the prompt's true size."""


def _blocks(size: int) -> Iterator[tuple[int, int]]:
    start = 0
    while (end := start + max(_SMALLEST_BLOCK_BYTES, start // 32)) <= size:
        yield start, end
        start = end

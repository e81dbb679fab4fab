"""A prompt's token ids, in the form that the exact index looks up."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from router.sources.events.blocks import TOKEN_BYTES, chain, root_key

MAX_BLOCKS = 8192  # of one prompt: hashing them takes a few milliseconds


class PromptTokens(Sequence[int]):
    """Raises OverflowError for a number that is no token id."""

    def __init__(self, ids: Iterable[int], salt: str | None = None) -> None:
        self._ids = array("I", ids)
        self._salt = salt
        self._keys: dict[tuple[int, str | None], list[int]] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, position: Any) -> Any:
        return self._ids[position]

    def keys(self, block_size: int, adapter: str | None) -> list[int]:
        """The last token is left out, since an engine always computes it."""
        if (block_size, adapter) not in self._keys:
            size = min(len(self._ids) - 1, MAX_BLOCKS * block_size) * TOKEN_BYTES
            root = root_key(adapter, self._salt)
            self._keys[block_size, adapter] = chain(self._ids.tobytes()[:size], block_size, root)
        return self._keys[block_size, adapter]

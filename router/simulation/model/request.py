"""One sequence inside an engine."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol


class ReadResult(enum.Enum):
    RIGHT = "right"
    WRONG = "wrong"  # bytes arrived, but not this prompt's; a real engine can't tell
    FAILED = "failed"


class KvSource(Protocol):
    """KV that another engine holds for a request."""

    def read(self, content: int, done: Callable[[ReadResult], None]) -> None:
        """Ends the transfer of the prompt with this digest, and lets the holder free it."""

    def renew(self) -> None: ...

    def release(self) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    id: str
    prompt_tokens: int
    max_tokens: int  # the answer's length
    block_hashes: Sequence[int]  # may go on past the prompt, so that the answer is cached too
    on_tokens: Callable[["Request", int], None]
    keep_kv: bool = False  # a prefill leg: its blocks stay pinned when it ends
    source: KvSource | None = None  # a decode leg; None again once its KV has arrived
    content: int = 0  # a digest of the prompt, by which a read of another prompt's KV shows

    generated_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int | None = None  # found in this engine's caches when first admitted
    finished: bool = False
    failed: bool = False
    corrupt: bool = False  # its KV is not what its prompt would give
    preemptions: int = 0
    blocks: int = 0
    hashed_blocks: int = 0  # the leading blocks that others can find
    copies: set[int] = field(default_factory=set)  # those of them that another request held first
    loading: bool = False

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

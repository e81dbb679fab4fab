"""What placement knows of a request."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from xxhash import xxh3_64_intdigest

MAX_BLOCKS = 256
BYTES_PER_TOKEN = 4  # until an engine has said otherwise

_BLOCK_ENDS = list(accumulate(range(MAX_BLOCKS - 1), lambda end, _: end + max(256, end // 24), initial=256))


def block_ends(prompt_bytes: int) -> list[int]:
    """Blocks grow with their position: a match is known to 256 bytes or 4%, and a long prompt has few of them."""
    return _BLOCK_ENDS[: bisect_right(_BLOCK_ENDS, prompt_bytes)]


@dataclass(frozen=True, slots=True)
class Prefix:
    """A prompt as a chain of blocks. Two prompts share a key exactly when they agree up to that block's end."""

    keys: Sequence[int] = ()
    ends: Sequence[int] = ()  # the estimated token position at which each block ends


@dataclass(slots=True)
class Demand:
    prompt_tokens: int  # estimated, unless the prompt is token ids
    prefix: Prefix
    max_output_tokens: int | None = None
    model: str | None = None
    session: str | None = None
    streamed: bool = True
    splittable: bool = True  # one hand-off can serve it
    text_bytes: int = 0  # what the estimate was made from; 0 if the prompt's true size can teach nothing
    token_ids: Sequence[int] | None = None  # for an exact index
    expected_output_tokens: float = 256.0  # set by the placer, from the answers so far
    peer_session_key: int = 0

    @property
    def session_key(self) -> int:
        """The same in every router; 0 without a session."""
        return xxh3_64_intdigest(self.session.encode(errors="replace")) if self.session else self.peer_session_key


@dataclass(frozen=True, slots=True)
class Usage:
    """What an engine's reply said of a request."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

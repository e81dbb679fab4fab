"""What placement knows of a request."""

from collections.abc import Sequence
from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Usage:
    """What an engine's reply said of a request."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

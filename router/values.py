"""The base of the small records that every request makes by the dozen. msgspec builds one without running Python."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

T = TypeVar("T")


class Value(msgspec.Struct, gc=False):
    """The cycle collector doesn't see one, so nothing that it holds may refer back to it."""


def like_dataclass(kind: type[T]) -> type[T]:
    """Lets `dataclasses.replace`, `fields` and `asdict` take a Value, as users' policies may."""
    kind.__doc__ = kind.__doc__ or kind.__name__  # or it would evaluate the annotations, to write one
    return dataclass(init=False, repr=False, eq=False, match_args=False)(kind)

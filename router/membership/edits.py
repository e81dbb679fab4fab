"""What operators have changed through `/workers`. Of two edits to one engine the later stands, on every router."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from router.fleet.fleet import MAX_ENGINES
from router.fleet.spec import EngineSpec
from router.transport.address import Address

Place = tuple[str, int, str]


@dataclass(frozen=True, slots=True)
class Edit:
    """One with only an address and a stamp takes back the edit before it."""

    address: Address
    spec: EngineSpec | None = None  # in place of what a source says
    added: bool = False  # a member even if no source lists it
    draining: bool = False
    removed: bool = False
    stamp: int = 0

    @property
    def is_blank(self) -> bool:
        return not (self.spec or self.draining or self.removed)


def merged(edits: Mapping[Place, Edit], others: Iterable[Edit]) -> dict[Place, Edit]:
    """The result doesn't depend on the order of merging. Past the limit, the oldest blank edits are forgotten."""
    latest = dict(edits)
    for edit in others:
        known = latest.get(edit.address.place)
        if known is None or (known != edit and (edit.stamp, repr(edit)) > (known.stamp, repr(known))):
            latest[edit.address.place] = edit
    if len(latest) <= MAX_ENGINES:
        return latest
    ranked = sorted(latest.items(), key=lambda item: (item[1].is_blank, -item[1].stamp, item[0]))
    return dict(ranked[:MAX_ENGINES])

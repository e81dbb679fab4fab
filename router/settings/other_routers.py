"""Reads the table of what other routers' flags and policy names mean here."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import yaml


@dataclass(frozen=True, slots=True)
class OtherRouters:
    """Each key is a flag's name, or its name and one value."""

    means: dict[str, str]
    ignored: dict[str, str]  # and why
    missing: dict[str, str]  # and what to do
    policies: dict[str, str]

    def knows(self, key: str) -> bool:
        return key in self.means or key in self.ignored or key in self.missing

    def flags(self) -> list[str]:
        return [key for key in (*self.means, *self.ignored, *self.missing) if " " not in key]


@cache
def other_routers() -> OtherRouters:
    table = yaml.safe_load((files("router.settings") / "other_routers.yaml").read_bytes())
    ignored, missing = (
        {flag: reason for reason, flags in table[part].items() for flag in flags} for part in ("ignored", "missing")
    )
    return OtherRouters(table["means"], ignored, missing, table["policies"])

"""What a check found, and how it is printed."""

import shutil
import sys
import textwrap
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warn", "FAIL"]

_MAX_QUOTED = 240


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    subject: str
    fact: str
    remedy: str = ""

    def text(self) -> str:
        """Much of it comes from engines, so nothing in it may act on the terminal."""
        lines = [f"  {self.level:5} {self.subject}: {self.fact}"]
        if self.remedy:
            lines.append(f"        -> {self.remedy}")
        width = max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else sys.maxsize
        wrapper = textwrap.TextWrapper(
            width, subsequent_indent=" " * 11, break_on_hyphens=False, break_long_words=False
        )
        return "\n".join(wrapper.fill("".join(c if c.isprintable() else " " for c in line)) for line in lines)


def quoted(body: bytes) -> str:
    return " ".join(body[:_MAX_QUOTED].decode(errors="replace").split()) or "no body"


def some_of(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

"""Reads the command line. A flag's value is the words up to the next flag."""

import logging
import re
from collections.abc import Iterator, Sequence

from router.errors import UsageError
from router.settings.given import Given, as_flag, closest, is_list, safe_to_show, setting_named
from router.settings.model import Settings
from router.settings.other_routers import other_routers

logger = logging.getLogger(__name__)


def read_flags(argv: Sequence[str]) -> list[Given]:
    """What another router's flag implies comes first, so that our own flags overrule it."""
    theirs, own, implied = other_routers(), [], []
    ignored: dict[str, list[str]] = {}
    for flag, words in _grouped(argv):
        name = flag.lstrip("-").lower().replace("_", "-")
        with_value = f"{name} {' '.join(words).lower()}"
        key = with_value if theirs.knows(with_value) else name
        if key == name and (setting := setting_named(name)):
            own.append(_given(setting, words, flag))
        elif key in theirs.means:
            if words and key == name and "{}" not in theirs.means[key]:
                raise UsageError(f"{flag} doesn't take that value")
            meant = [each for word in theirs.means[key].split() for each in (words if word == "{}" else [word])]
            implied += [_given(ours[2:].replace("-", "_"), value, flag) for ours, value in _grouped(meant)]
        elif key in theirs.ignored:
            ignored.setdefault(theirs.ignored[key], []).append(f"--{key}")
        elif key in theirs.missing:
            raise UsageError(f"--{key} is not supported: {theirs.missing[key]}")
        else:
            near = closest(name, theirs.flags())
            hint = f"did you mean {as_flag(near)}?" if near else "--help-all lists them"
            raise UsageError(f"unknown flag {safe_to_show(flag)}; {hint}")
    for reason, flags in ignored.items():
        logger.warning("ignoring %s: %s", ", ".join(dict.fromkeys(flags)), reason)
    return implied + own


def _grouped(argv: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    starts = [index for index, word in enumerate(argv) if word.startswith("--")]
    if argv and starts[:1] != [0]:
        raise UsageError("expected a flag first, such as --prefill URL or --config FILE")
    for start, end in zip(starts, [*starts[1:], len(argv)], strict=False):
        flag, *attached = re.split(r"[= ]", argv[start], maxsplit=1)
        yield flag, [*attached, *argv[start + 1 : end]]


def _given(name: str, words: list[str], flag: str) -> Given:
    if not words and Settings.model_fields[name].annotation is bool:
        return Given(name, "true", flag)
    if is_list(name) and (words or name in ("worker_urls", "cors_allowed_origins", "ca_cert_paths")):
        return Given(name, words, flag)
    if len(words) != 1:
        raise UsageError(f"{flag} takes one value, not {len(words)}" if words else f"{flag} needs a value")
    return Given(name, words[0], flag)

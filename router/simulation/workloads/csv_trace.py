"""Azure's CSV traces (a time and two lengths, no prefixes), also as a spreadsheet saves them."""

import csv
import re
from datetime import datetime, timezone

from router.simulation.workloads.rows import MAX_TOKENS, BadRow
from router.simulation.workloads.traffic import Conversation, Turn, chain

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_COUNT = re.compile(r"(\d{1,9}|[1-9]\d{0,2}(?:[,.' \u00a0\u202f\u2019]\d{3}){1,2})(?:[.,]0{1,2})?")
_TIME = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[T ]+(\d\d?):(\d\d):(\d\d)(?:[.,](\d+))? ?(Z|UTC|[+-]\d\d:?\d\d)?", re.IGNORECASE
)


def read_csv(lines: list[str]) -> list[Conversation]:
    if not any(line.strip() for line in lines):
        return []
    header_line, delimiter, header = _find_header(lines)
    positions = [header.index(name.lower()) for name in COLUMNS]
    conversations: list[Conversation] = []
    for number, line in enumerate(lines[header_line:], header_line + 1):
        cells = _cells(number, line, delimiter)
        if not any(cells) or cells[0].startswith("#") or (cells[0][:1].isalpha() and _names(cells) == header):
            continue
        if len(cells) <= max(positions) or any(cells[len(header) :]):
            raise BadRow(number, f"{len(cells)} cells under a header of {len(header)}")
        time, prompt, output = (cells[position] for position in positions)
        try:
            segments = chain([(len(conversations), _count(COLUMNS[1], prompt))])
            conversations.append(Conversation(_seconds(time), (Turn(segments, _count(COLUMNS[2], output)),)))
        except ValueError as error:
            raise BadRow(number, str(error)) from None
    return conversations


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            names = _names(_cells(number, line, delimiter))
            if all(names.count(name.lower()) == 1 for name in COLUMNS):
                return number, delimiter, names
    raise BadRow(1, f"expected JSON lines, or CSV with one column each of {', '.join(COLUMNS)}")


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise BadRow(number, str(error)) from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell).lower() for cell in cells]


def _count(column: str, cell: str) -> int:
    """Counts are whole, so a separator before three digits groups thousands. Only `12.000` could be either."""
    match = _COUNT.fullmatch(f"{float(cell):.2f}" if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", cell) else cell)
    if not match or re.fullmatch(r"\d+\.000", cell) or (count := int(re.sub(r"\D", "", match[1]))) > MAX_TOKENS:
        raise ValueError(f"{column} is {cell[:40]!r}; expected a count of tokens in plain digits, up to {MAX_TOKENS}")
    return max(1, count)


def _seconds(cell: str) -> float:
    match = _TIME.fullmatch(cell)
    if not match:
        raise ValueError(f"{COLUMNS[0]} is {cell[:40]!r}; write it year first and with seconds: 2023-11-16 18:15:46.68")
    year, month, day, hour, minute, second = map(int, match.groups()[:6])
    offset = match[8] or "Z"
    zone = timezone.utc if offset.isalpha() else datetime.strptime(offset, "%z").tzinfo
    return datetime(year, month, day, hour, minute, second, tzinfo=zone).timestamp() + float(f"0.{match[7] or 0}")

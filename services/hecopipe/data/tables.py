"""CSV and its relatives, as spreadsheets and people write them."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from hecopipe.data.samples import MOST_RECORD_CHARACTERS, Place
from hecopipe.errors import InputError

_NO_SEPARATOR = "\x1f"  # of a single column, whose commas are text
SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_TITLE_LINES, _SAMPLED_ROWS = 30, 20


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]
    is_spaced: bool  # after each separator


def find_header(head: str, is_header: Callable[[Sequence[str]], bool]) -> Header | None:
    """The first line that names the columns. What is above it is a title."""
    lines = ((number, line) for number, line in enumerate(head.split("\n"), 1) if line.strip())
    candidates = product(islice(lines, _TITLE_LINES), (*SEPARATORS, _NO_SEPARATOR))
    for (number, line), separator in candidates:
        if (separator in line or separator == _NO_SEPARATOR) and len(line) < 100_000:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if is_header(names):
                return Header(number, separator, names, f"{separator} " in line)
    return None


def is_regular(head: str, header: Header) -> bool:
    """Whether a table follows, and not prose that happens to begin like one."""
    rows = table_rows(iter([head[: head.rfind("\n") + 1] or head]), "", header, padded=False)
    widths = []
    try:
        for _, cells in islice(rows, _SAMPLED_ROWS):
            widths.append(len(cells))
    except InputError:
        widths.append(0)
    has_columns = len(header.names) > 1 or '\n"[{' in head
    return has_columns and widths.count(len(header.names)) > 0.6 * len(widths)


def table_rows(
    pieces: Iterator[str], name: str, header: Header, *, padded: bool = True
) -> Iterator[tuple[Place, list[str]]]:
    """Those below the header that have anything in them."""
    csv.field_size_limit(2 * MOST_RECORD_CHARACTERS)
    lines, width = _Lines(pieces, name), len(header.names)
    for _ in range(header.line):
        lines.begin_row()
        next(lines)
    reader = csv.reader(
        lines, delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True
    )
    while True:
        place = lines.begin_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = _unquoted(lines.keep_first_only(), header, place)
        if any(cell.strip() for cell in cells[width:]):
            raise place.error(
                f"it has {len(cells)} cells, and the header {width}: put quotes around a cell "
                f"that has {SEPARATORS.get(header.separator, 'separators')} in it"
            )
        if any(cell.strip() for cell in cells):
            yield place, cells[:width] + [""] * (width - len(cells)) * padded


def _unquoted(line: str, header: Header, place: Place) -> list[str]:
    """Tab-separated files are often written with no quoting, and a cell may begin with a quote."""
    cells = line.removesuffix("\n").split(header.separator)
    if header.separator == "\t" and len(cells) == len(header.names):
        return cells
    raise place.error('a quoted cell is not closed, or has a " that is not doubled')


class _Lines:
    """For csv.reader. It knows the lines of the row that is being read."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._ahead: deque[str] = deque()
        self._row: list[str] = []
        self._rest, self._row_size, self._row_line = "", 0, 1

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        while not self._ahead:
            self._check(len(self._rest))
            if (piece := next(self._pieces, None)) is not None:
                *whole, self._rest = (self._rest + piece).split("\n")
                self._ahead += (line + "\n" for line in whole)
            elif self._rest:
                self._ahead, self._rest = deque([self._rest]), ""
            else:
                raise StopIteration
        self._row.append(line := self._ahead.popleft())
        self._row_size += len(line)
        self._check(0)
        return line

    def begin_row(self) -> Place:
        self._row_line += len(self._row)
        self._row, self._row_size = [], 0
        return Place(self._name, self._row_line)

    def keep_first_only(self) -> str:
        self._ahead.extendleft(reversed(self._row[1:]))
        del self._row[1:]
        return self._row[0]

    def _check(self, coming: int) -> None:
        if self._row_size + coming > MOST_RECORD_CHARACTERS:
            raise Place(self._name, self._row_line).too_long("is a quote left open?")

"""CSV and its relatives, as spreadsheets and people write them."""

from __future__ import annotations

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from hecopipe.core.errors import InputError
from hecopipe.data.samples import MAX_RECORD_CHARACTERS, Place

_NO_SEPARATOR = "\x1f"  # of a single column, whose commas are text
SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
TITLE_LINES, _SAMPLED_ROWS = 30, 20


@dataclass(frozen=True)
class Header:
    line: int  # the header's last line, counted from 1
    separator: str
    names: list[str]
    is_spaced: bool  # whether a space follows each separator
    rows_above: tuple[int, ...]  # the lines above it that have as many cells


def find_header(head: str, fields_in: Callable[[Sequence[str]], int]) -> Header | None:
    """Return the first line that names the columns. One known name alone may be a title or cell."""
    found = None
    for header in _rows_as_headers(head):
        if (fields := fields_in(header.names)) > 1:
            return header
        if fields and not (found or header.rows_above):
            if filled(header.names) > 1:
                return header
            found = header
    return found


def _rows_as_headers(head: str) -> Iterator[Header]:
    csv.field_size_limit(2 * MAX_RECORD_CHARACTERS)
    lines = head.split("\n")
    widths: dict[int, int] = {}
    for index in islice((i for i, line in enumerate(lines) if line.strip()), TITLE_LINES):
        line, widest = lines[index], 0
        for separator in (*(each for each in SEPARATORS if each in line), _NO_SEPARATOR):
            following = (each + "\n" for each in lines[index : index + TITLE_LINES])
            reader = csv.reader(following, delimiter=separator, skipinitialspace=True)
            names = next(reader)
            above = tuple(n for n, width in widths.items() if width >= max(2, filled(names)))
            yield Header(index + reader.line_num, separator, names, f"{separator} " in line, above)
            widest = max(widest, filled(names))
        widths[index + 1] = widest


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_regular(head: str, header: Header) -> bool:
    """Return whether a table follows the header, and not Markdown or prose that starts like one."""
    rows = table_rows(iter([head[: head.rfind("\n") + 1] or head]), "", header, padded=False)
    widths: list[int] = []
    try:
        for _, cells in islice(rows, _SAMPLED_ROWS):
            if not widths and not "".join(cells).strip(":- "):
                return False
            widths.append(len(cells))
    except InputError:
        widths.append(0)
    has_columns = len(header.names) > 1 or '\n"[{' in head
    full = sum(width >= min(2, len(header.names)) for width in widths)
    return has_columns and full > 0.6 * len(widths)


def table_rows(
    pieces: Iterator[str], name: str, header: Header, *, padded: bool = True
) -> Iterator[tuple[Place, list[str]]]:
    """Yield the place and cells of each row below the header that is not blank."""
    lines, width = _Lines(pieces, name), len(header.names)
    for _ in range(header.line):
        lines.begin_row()
        next(lines, None)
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
            # Tab-separated files are often written unquoted, and a cell may begin with a quote.
            cells = lines.keep_first_only().removesuffix("\n").split("\t")
            if header.separator != "\t" or len(cells) != width:
                problem = 'a quoted cell is not closed, or has a " that is not doubled'
                raise place.error(problem) from None
        if header.separator == "\t" and lines.are_rows(width):
            raise place.error('a cell opens with ", and takes in whole rows: double that quote')
        if any(cell.strip() for cell in cells[width:]):
            raise place.error(
                f"it has {len(cells)} cells, and the header {width}: put quotes around a cell "
                f"that has {SEPARATORS.get(header.separator, 'separators')} in it"
            )
        if any(cell.strip() for cell in cells):
            yield place, cells[:width] + [""] * (width - len(cells)) * padded


class _Lines:
    """Feeds lines to csv.reader, limits a row's size, and can put a row's lines back."""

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

    def are_rows(self, width: int) -> bool:
        """Return whether each line of this row could be a whole row, and has no doubled quote."""
        fit = (line.count("\t") == width - 1 and '""' not in line for line in self._row)
        return min(len(self._row), width) > 1 and all(fit)

    def keep_first_only(self) -> str:
        self._ahead.extendleft(reversed(self._row[1:]))
        del self._row[1:]
        return self._row[0]

    def _check(self, coming: int) -> None:
        if self._row_size + coming > MAX_RECORD_CHARACTERS:
            raise Place(self._name, self._row_line).too_long("is a quote left open?")

"""Detecting each data file's format, and reading it as samples."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from hecopipe.core.errors import InputError
from hecopipe.data import tables
from hecopipe.data.encodings import UTF_8, declared_encoding, find_encoding
from hecopipe.data.fields import read_sample
from hecopipe.data.json_records import json_records
from hecopipe.data.samples import Document, Place, Sample, Skipped
from hecopipe.data.shapes import Shape, find_shape, known_fields, no_shape
from hecopipe.data.sources import PARQUET, Source, sources_in, why_no_data
from hecopipe.data.text import between_words, decoded
from hecopipe.data.turns import is_turn
from hecopipe.data.workbooks import Sheet, is_workbook, sheets_in
from hecopipe.schema.spec import DataSpec

_JSON_SUFFIXES, _TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab", ".psv")
_OPENS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_FIELD_NAME = re.compile(r'"([^"\\]{1,100})"\s*:')
_MAX_KINDS = 100


class Reading:
    """Iterates over the samples of a file or a packed folder, without loading it whole.

    `kinds` counts the samples so far by their format and shape, and `notes` by what was left out of
    them or assumed about them. The keys of both are messages for the user.
    """

    def __init__(self, path: Path, name: str, spec: DataSpec) -> None:
        self._path, self.name, self.spec = path, name, spec
        self.kinds: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self._shape_of = lru_cache(_MAX_KINDS)(self._find_shape)

    def __iter__(self) -> Iterator[Sample]:
        first_skipped = None
        self.kinds.clear()
        self.notes.clear()
        for source in sources_in(self._path, self.name):
            for sample in self._samples(source):
                if isinstance(sample, Skipped):
                    first_skipped = first_skipped or sample
                yield sample
        if not self.kinds:
            raise nothing_left(self.name, first_skipped)

    def note(self, notes: Iterable[str]) -> None:
        """Count one sample under each of these notes."""
        for note in sorted(notes):
            _count(self.notes, note)

    def check(self) -> None:
        """Read all the data, to raise any error in it."""
        for sample in self:
            for _ in sample.pieces if isinstance(sample, Document) else ():
                pass

    def _samples(self, source: Source) -> Iterator[Sample]:
        if source.left_out:
            return iter([Skipped(Place(source.name), source.left_out)])
        start, spec = source.head(), self.spec
        if start.startswith(PARQUET) and b"\0" in start:
            return self._of_parquet(source)
        if is_workbook(source):
            return self._of_workbook(source)
        if (kind := why_no_data(start)) and spec.data_format != "text":
            raise InputError(f"{source.name} is {kind}")
        encoding = declared_encoding(start) or spec.encoding or find_encoding(source)
        if encoding not in (UTF_8, spec.encoding, declared_encoding(start)):
            self.note([f"{encoding} is a guess: if letters look wrong, name the --encoding"])
        pieces = decoded(source, encoding)
        head = next(pieces)
        saved_as = "" if encoding == UTF_8 else f" in {encoding}"
        header = tables.find_header(head, partial(known_fields, spec=spec))
        whole = chain([head], pieces)
        match spec.data_format or self._format(source, head, header):
            case "json":
                return self._of_json(json_records(whole, source.name), f"JSON{saved_as}")
            case "csv" if header:
                return self._of_table(whole, source.name, header, saved_as)
            case "csv" if head.strip():
                raise self._no_header(head, source.name)
        return self._of_text(source, whole, f"plain text{saved_as}")

    def _format(self, source: Source, head: str, header: tables.Header | None) -> str:
        """Return "json", "csv" or "text", by the content if that is clear, or else by the name."""
        is_named = self.spec.names_columns
        if _OPENS_AS_JSON.match(head):
            fields = list(dict.fromkeys(_FIELD_NAME.findall(head)))
            is_known = known_fields(fields, self.spec) or "role" in fields
            if is_known or is_named or source.suffix in _TABLE_SUFFIXES:
                return "json"
        if header and tables.is_regular(head, header):
            return "csv"
        if source.suffix in _JSON_SUFFIXES:
            return "json"
        is_table = source.suffix in _TABLE_SUFFIXES or (is_named and source.is_alone)
        return "csv" if is_table else "text"

    def _of_text(self, source: Source, pieces: Iterator[str], kind: str) -> Iterator[Sample]:
        rest = dropwhile(lambda piece: not piece.strip(), between_words(pieces))
        if (first := next(rest, None)) is not None:
            self.kinds[kind] += 1
            yield Document(Place(source.name), chain([first], rest), has_ends=not source.is_alone)
        elif not source.is_alone:
            yield Skipped(Place(source.name), "it is empty")

    def _of_json(self, records: Iterable[tuple[Place, Any]], kind: str) -> Iterator[Sample]:
        for place, value in records:
            if isinstance(value, str | list):
                value = {"text" if isinstance(value, str) else "messages": value}
            if not isinstance(value, dict):
                raise place.error('a record must be an object, such as {"text": "..."}')
            if not value:
                yield Skipped(place, "it is empty")
            elif shape := self._shape_of(tuple(value)):
                yield self._sample(shape, place, value, kind)
            elif (inner := _wrapped_records(value)) and is_turn(inner[0]):
                yield from self._of_json([(place, inner)], kind)
            elif inner and not place.record:
                numbered = ((place._replace(record=n), each) for n, each in enumerate(inner, 1))
                yield from self._of_json(numbered, kind)
            else:
                find_shape(list(value), self.spec, place)

    def _of_table(
        self, pieces: Iterator[str], name: str, header: tables.Header, saved_as: str
    ) -> Iterator[Sample]:
        shape = find_shape(header.names, self.spec, Place(name, header.line))
        separators = tables.SEPARATORS.get(header.separator)
        kind = f"a table{f' with {separators}' if separators else ''}{saved_as}"
        for line in header.rows_above:
            yield Skipped(Place(name, line), "it is above the header")
        yield from self._of_rows(tables.table_rows(pieces, name, header), header.names, shape, kind)

    def _of_rows(
        self, rows: Iterable[tuple[Place, list[str]]], names: list[str], shape: Shape, kind: str
    ) -> Iterator[Sample]:
        for place, cells in rows:
            if cells == names:
                yield Skipped(place, "it repeats the header")
            else:
                yield self._sample(shape, place, dict(zip(names, cells, strict=True)), kind)

    def _of_workbook(self, source: Source) -> Iterator[Sample]:
        """Yield the rows of each sheet that has a header, and report the others as skipped."""
        problems, has_table = [], False
        for sheet in sheets_in(source):
            place = Place(f"{source.name}, sheet {sheet.name!r}", unit="row")
            top = list(islice(sheet.rows, tables.TITLE_LINES))
            counts = [known_fields(cells, self.spec) for _, cells in top]
            if any(counts):
                has_table = True
                index = next(i for i, count in enumerate(counts) if count >= min(2, max(counts)))
                yield from self._of_sheet(sheet._replace(rows=chain(top, sheet.rows)), place, index)
            elif top:
                number, names = max(top, key=lambda row: min(2, tables.filled(row[1])))
                problems.append(no_shape(names, self.spec, place._replace(line=number)))
                yield Skipped(place, "it has no header that names the columns")
            elif sheet.is_hidden:
                yield Skipped(place, "it is hidden")
        if problems and not has_table and source.is_alone:
            raise problems[0]

    def _of_sheet(self, sheet: Sheet, place: Place, title_rows: int) -> Iterator[Sample]:
        rows = ((place._replace(line=number), cells) for number, cells in sheet.rows)
        *titles, (header_place, names) = islice(rows, title_rows + 1)
        for title, cells in titles:
            if tables.filled(cells) >= max(2, tables.filled(names)):
                yield Skipped(title, "it is above the header")
        shape = find_shape(names, self.spec, header_place)
        yield from self._of_rows(rows, names, shape, "a workbook")

    def _of_parquet(self, source: Source) -> Iterator[Sample]:
        from hecopipe.data.parquet import parquet_rows  # pyarrow is slow to import

        for shape, place, row in parquet_rows(source, self.spec):
            yield self._sample(shape, place, row, "Parquet")

    def _find_shape(self, names: tuple[str, ...]) -> Shape | None:
        with suppress(InputError):  # the caller raises it again, with the record's place
            return find_shape(names, self.spec, Place(""))
        return None

    def _sample(self, shape: Shape, place: Place, record: Mapping[str, Any], kind: str) -> Sample:
        sample, notes = read_sample(shape, place, record)
        if not isinstance(sample, Skipped):
            _count(self.kinds, f"{kind}: {shape.description}")
            self.note(notes)
        return sample

    def _no_header(self, head: str, name: str) -> InputError:
        header = tables.find_header(head, lambda names: 2 * (sum(map(bool, names)) > 1))
        header = header or tables.find_header(head, any)
        names, line = (header.names, header.line) if header else ([], 1)
        problem = no_shape(names, self.spec, Place(name, line))
        return InputError(f"{problem}. If it is plain text, add --data-format text")


def nothing_left(name: str, first_skipped: Skipped | None) -> InputError:
    if first_skipped is None:
        return InputError(f"{name} is empty: there is no text to train on")
    return InputError(
        f"nothing in {name} can be trained on; {first_skipped.place}: {first_skipped.reason}"
    )


def _count(counts: Counter[str], words: str) -> None:
    counts[words if words in counts or len(counts) < _MAX_KINDS else "other"] += 1


def _wrapped_records(value: dict[str, Any]) -> list[Any]:
    """Return the one list of objects in a wrapper such as {"version": 1, "data": [...]}, or []."""
    lists = [each for each in value.values() if isinstance(each, list) and each]
    lists = [each for each in lists if isinstance(each[0], dict)]
    return lists[0] if len(lists) == 1 else []

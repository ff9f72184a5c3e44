"""Streaming reader for Excel and OpenDocument workbooks."""

from __future__ import annotations

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import IO, Any, NamedTuple

from hecopipe.core import confined
from hecopipe.core.errors import InputError, LimitError
from hecopipe.data import workbook_process
from hecopipe.data.sources import OLD_OFFICE, ZIP, Source

_OPEN_DOCUMENT = b"application/vnd.oasis.opendocument.spreadsheet"
_OLD_SUFFIXES = ".doc", ".dot", ".ppt", ".pps", ".msg", ".db", ".msi", ".pub", ".vsd"


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    rows: Iterator[tuple[int, list[str]]]  # the number and cells of each row that is not blank


def is_workbook(source: Source) -> bool:
    """Return whether a file is a workbook, and not another zip archive or Office document."""
    if (head := source.head()).startswith(OLD_OFFICE):
        return source.suffix not in _OLD_SUFFIXES
    if head.startswith(ZIP):
        with source.open(seekable=True) as file, suppress(zipfile.BadZipFile, OSError):
            names = zipfile.ZipFile(file).namelist()
            return _OPEN_DOCUMENT in head or any(n.startswith("xl/workbook.") for n in names)
        return source.suffix in (".xlsx", ".xlsm", ".xlsb", ".ods")  # cut short
    return False


def sheets_in(source: Source) -> Iterator[Sheet]:
    """Yield a workbook's sheets. Each is valid until the next is taken."""
    with tempfile.TemporaryFile() as copy:
        with source.open() as file:
            shutil.copyfileobj(file, copy)
        copy.seek(0)
        for (name, is_hidden), lines in groupby(_lines(copy, source.name), lambda each: each[0]):
            yield Sheet(name, is_hidden, ((row[0], row[1:]) for _, row in lines if row))


def _lines(workbook: IO[bytes], name: str) -> Iterator[tuple[tuple[str, bool], list[Any]]]:
    with confined.start(workbook_process.__name__, workbook) as process:
        assert process.stdout
        try:
            for line in (json.loads(each) for each in process.stdout if each.endswith(b"\n")):
                if isinstance(line, dict) and "error" in line:
                    raise InputError(
                        f"{name} cannot be read as a workbook ({line['error'][:200]}): save it "
                        "again without a password, or as CSV"
                    )
                if isinstance(line, dict):
                    sheet, line = (line["sheet"], line["is_hidden"]), []
                yield sheet, line
            if process.wait():
                raise LimitError(
                    f"{name} is damaged, or needs more than {workbook_process.MAX_SECONDS} s or "
                    f"{workbook_process.MAX_MEMORY_BYTES >> 30} GiB to read: save it as CSV"
                )
        finally:
            process.kill()

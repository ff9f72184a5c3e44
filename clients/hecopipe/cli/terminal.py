"""Helpers that safely print text from users or peers."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from hecopipe.core.errors import HecopipeError, describe


def printable(text: str, keep: str = "") -> str:
    """Escape control characters other than `keep`, so that text cannot control the terminal."""
    return "".join(
        each if each.isprintable() or each in keep else repr(each)[1:-1] for each in text
    )


class StatusPrinter:
    """Print status lines to standard error, skipping consecutive repeats."""

    def __init__(self) -> None:
        self._last = ""

    def __call__(self, text: str) -> None:
        if text != self._last:
            print(printable(text), file=sys.stderr, flush=True)
        self._last = text


def report_error(error: BaseException) -> int:
    """Print an error in one line, and return the exit status for it."""
    print(f"error: {printable(describe(error))}", file=sys.stderr, flush=True)
    return error.exit_status if isinstance(error, HecopipeError) else 1


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

"""A channel's rate over time, and reading one from a trace."""

from __future__ import annotations

import math
import re
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from hecopipe.core.errors import InputError

_BYTES_PER_MBIT = 125_000
_MAHIMAHI_PACKET_MBIT = 1500 / _BYTES_PER_MBIT
_MAHIMAHI_BIN_MS = 50
# A spreadsheet's #REF! or #N/A is a broken value.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")

Steps = Sequence[tuple[float, float]]


class Rate:
    """A looped series of (duration in seconds, Mbit/s) steps. A zero rate stalls the queue."""

    def __init__(self, steps: Steps) -> None:
        if not any(mbit > 0 for _, mbit in steps):
            raise InputError("its rate is never above zero")
        self.steps = tuple(steps)
        self._rates = [mbit * _BYTES_PER_MBIT for _, mbit in steps]
        self._ends = list(accumulate(seconds for seconds, _ in steps))
        self.period_s = self._ends[-1]
        self.mean_mbit = sum(seconds * mbit for seconds, mbit in steps) / self.period_s

    @classmethod
    def constant(cls, mbit: float) -> Rate:
        return cls([(1.0, mbit)])

    @classmethod
    def from_points(cls, points: Steps) -> Rate:
        """Build from (start second, Mbit/s) points. The last lasts as long as the one before."""
        spans = [b[0] - a[0] for a, b in pairwise(points)]
        spans += spans[-1:] or [1.0]
        return cls([(span, mbit) for span, (_, mbit) in zip(spans, points, strict=True)])

    def scaled(self, factor: float) -> Rate:
        return Rate([(seconds, mbit * factor) for seconds, mbit in self.steps])

    def at(self, time: float) -> float:
        """Return the rate at `time`, in bytes per second."""
        return self._rates[self._step_at(time % self.period_s)]

    def finish(self, start: float, size: float) -> float:
        """Return the time at which a transmission of `size` bytes from `start` ends."""
        loops, size = divmod(size, self.mean_mbit * _BYTES_PER_MBIT * self.period_s)
        time, phase = start + loops * self.period_s, start % self.period_s
        index = self._step_at(phase)
        span = self._ends[index] - phase
        while size > span * self._rates[index]:
            time, size = time + span, size - span * self._rates[index]
            index = (index + 1) % len(self.steps)
            span = self.steps[index][0]
        return time + size / self._rates[index] if size else time

    def _step_at(self, phase: float) -> int:
        return min(bisect(self._ends, phase), len(self._ends) - 1)


def parse_trace(text: str) -> Rate:
    """Parse lines of `seconds Mbit/s`, or Mahimahi's: the millisecond of each 1,500 bytes."""
    rows = _numbered_rows(text)
    if not rows:
        raise InputError("it has no lines of `seconds Mbit/s`")
    columns = len(rows[0][1])
    for (_, before), (line, row) in pairwise([rows[0], *rows]):
        if len(row) != columns or columns > 2:
            raise InputError(f"line {line} has {len(row)} numbers: write `seconds Mbit/s` on each")
        if row[0] < before[0] or (columns == 2 and row[0] == before[0] and row is not before):
            raise InputError(f"line {line}: time {row[0]:g} does not come after {before[0]:g}")
    if columns == 2:
        return Rate.from_points([(row[0], row[1]) for _, row in rows])
    return _from_mahimahi([int(row[0]) for _, row in rows])


def _numbered_rows(text: str) -> list[tuple[int, list[float]]]:
    rows: list[tuple[int, list[float]]] = []
    for line, content in enumerate(text.split("\n"), 1):
        cells = _cells(_COMMENT.sub("", content))
        numbers = [_number(cell) for cell in cells]
        if not cells or (not rows and all(each is None for each in numbers)):
            continue  # a title or a header
        for cell, number in zip(cells, numbers, strict=True):
            if number is None or not 0 <= number < math.inf:
                raise InputError(f"line {line}: {cell[:40]!r} is not a number of 0 or more")
        if len(cells) == 1 and not cells[0].isdigit():
            raise InputError(f"line {line}: {cells[0]} alone is not a Mahimahi millisecond")
        rows.append((line, [each for each in numbers if each is not None]))
    return rows


def _cells(line: str) -> list[str]:
    """Split at spaces, tabs or semicolons, where a comma is a decimal point; or else at commas."""
    line = line.replace('"', "").strip().strip(",;")
    if ";" not in line and (", " in line or len(line.split()) == 1):
        return line.replace(",", " ").split()
    return line.replace(";", " ").replace(",", ".").split()


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _from_mahimahi(milliseconds: list[int]) -> Rate:
    period_ms = milliseconds[-1]
    if not period_ms:
        raise InputError("a Mahimahi trace must last at least a millisecond")
    counts = Counter(max(0, each - 1) // _MAHIMAHI_BIN_MS for each in milliseconds)
    steps, covered_ms = [], 0
    for number, packets in counts.items():
        start_ms = number * _MAHIMAHI_BIN_MS
        if start_ms > covered_ms:
            steps.append(((start_ms - covered_ms) / 1e3, 0.0))
        covered_ms = min(start_ms + _MAHIMAHI_BIN_MS, period_ms)
        seconds = (covered_ms - start_ms) / 1e3
        steps.append((seconds, packets * _MAHIMAHI_PACKET_MBIT / seconds))
    return Rate(steps)

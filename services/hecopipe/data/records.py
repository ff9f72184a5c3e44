"""Numbered byte strings in a memory-mapped file: a job's images, or a worker's shard.

The strings come first, then a table of their numbers and ends, then their count.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from hecopipe.core.errors import PeerError


def write_records(path: Path, records: Iterable[tuple[int, bytes]]) -> Records:
    """Write (number, bytes) pairs, whose numbers must increase, and return the file opened."""
    numbers, ends = array("Q"), array("Q")
    with path.open("wb") as file:
        for number, record in records:
            file.write(record)
            numbers.append(number)
            ends.append(file.tell())
        file.write(bytes(-file.tell() % 8))
        for column in (numbers, ends, [len(ends)]):
            file.write(np.asarray(column, "<u8").tobytes())
    return Records(path)


class Records:
    def __init__(self, path: Path) -> None:
        self._bytes = np.memmap(path, np.uint8, "r")
        words = self._bytes[: len(self._bytes) // 8 * 8].view("<u8")
        if not len(words) or 2 * (count := int(words[-1])) >= len(words):
            raise PeerError("a shard of the data is damaged")
        self._numbers, self._ends = words[len(words) - 2 * count - 1 : -1].reshape(2, count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[bytes]:
        return map(self._at, range(len(self)))

    def __getitem__(self, number: int) -> bytes:
        index = int(self._numbers.searchsorted(np.uint64(number)))
        if index == len(self) or self._numbers[index] != number:
            raise PeerError(f"a shard of the data lacks row {number}")
        return self._at(index)

    def _at(self, index: int) -> bytes:
        return self._bytes[self._ends[index - 1] if index else 0 : self._ends[index]].tobytes()

"""Writing and reading arrays of bit fields and of unary numbers, a whole array at a time."""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

from hecopipe.codec.payload import PayloadError, Reader

Integers = NDArray[np.int64]
_NOTHING: Integers = np.empty(0, np.int64)


def bit_lengths(values: Integers) -> Integers:
    lengths: Integers = np.frexp(values)[1].astype(np.int64)
    return lengths


def differences(values: Integers) -> Integers:
    """Return each value less the one before, several times faster than `np.diff` with a prefix."""
    steps = values.copy()
    steps[1:] -= values[:-1]
    return steps


class BitWriter:
    """Keeps unary numbers apart from fields, so that a reader finds all their ends at once."""

    def __init__(self) -> None:
        self._values, self._widths, self._unary = [_NOTHING], [_NOTHING], [_NOTHING]

    def fields(self, values: Integers, widths: Integers) -> None:
        """Write the low `widths` bits of each value, at most 31."""
        self._values.append(values & ((1 << widths) - 1))
        self._widths.append(widths)

    def unary(self, values: Integers) -> None:
        self._unary.append(values)

    def finish(self) -> bytes:
        widths = np.concatenate(self._widths)
        starts, size = widths.cumsum() - widths, -(-int(widths.sum()) // 8)
        words = np.zeros(size // 4 + 2, np.int64)
        np.add.at(words, starts >> 5, np.concatenate(self._values) << (starts & 31))
        words[1:] |= words[:-1] >> 32
        ends = (np.concatenate(self._unary) + 1).cumsum()
        ones = np.zeros(ends[-1] if len(ends) else 0, np.bool_)
        ones[ends - 1] = True
        streams = words.astype("<u4").tobytes()[:size], np.packbits(ones).tobytes()
        return struct.pack("<II", *map(len, streams)) + b"".join(streams)


class BitReader:
    def __init__(self, reader: Reader) -> None:
        fields, unary = map(reader.take, reader.unpack("<II"))
        # Each byte starts a word, so that one lookup holds any field.
        self._words: Integers = np.ndarray(len(fields) + 1, "<i8", bytes(fields) + bytes(8), 0, 1)
        ends = np.flatnonzero(np.unpackbits(np.frombuffer(unary, np.uint8)).view(np.bool_))
        self._unary = differences(ends + 1) - 1
        self._size, self._at = 8 * len(fields), 0

    def fields(self, widths: Integers) -> Integers:
        ends = widths.cumsum() + self._at
        starts, self._at = ends - widths, int(ends[-1]) if len(ends) else self._at
        if self._at > self._size:
            raise PayloadError("its bit fields are cut short")
        values: Integers = (self._words[starts >> 3] >> (starts & 7)) & ((1 << widths) - 1)
        return values

    def unary(self, count: int) -> Integers:
        if count > len(self._unary):
            raise PayloadError("its unary numbers are cut short")
        taken, self._unary = self._unary[:count], self._unary[count:]
        return taken

"""The header that every payload starts with, and a bounds-checked reader."""

from __future__ import annotations

import math
import struct
from enum import IntEnum
from typing import Any

from hecopipe.core.errors import PeerError

MAX_DIMENSIONS = 8
MAX_VALUES = 1 << 28  # 1 GiB of fp32


class PayloadError(PeerError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"bad tensor payload: {problem}; do all services run the same version?")


class Encoding(IntEnum):
    FP32 = 1
    BF16 = 2
    INT8 = 3
    CENTRED = 4
    DITHERED = 5
    PREDICTED = 6
    ROTATED = 7
    LIGHT_CENTRED = 8
    LIGHT_ROTATED = 9


class Reader:
    def __init__(self, payload: bytes | memoryview) -> None:
        self._rest = memoryview(payload)

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise PayloadError("it is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def rest(self) -> memoryview:
        return self.take(len(self._rest))

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def finish(self) -> None:
        if self._rest:
            raise PayloadError(f"{len(self._rest)} bytes are left over")


def write_header(encoding: Encoding, shape: tuple[int, ...]) -> bytes:
    return struct.pack(f"<BB{len(shape)}I", encoding, len(shape), *shape)


def read_header(reader: Reader, max_values: int) -> tuple[Encoding, tuple[int, ...]]:
    code, dimensions = reader.unpack("<BB")
    if code not in tuple(Encoding):
        raise PayloadError(f"unknown encoding {code}")
    if dimensions > MAX_DIMENSIONS:
        raise PayloadError(f"it has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}")
    shape = reader.unpack(f"<{dimensions}I")
    if math.prod(max(size, 1) for size in shape) > max_values:
        raise PayloadError(f"shape {shape} has more than {max_values} values")
    if 0 in shape and code != Encoding.FP32:
        raise PayloadError("an empty tensor must be fp32")
    return Encoding(code), shape

"""Splitting an array into gRPC messages, and joining it again."""

from __future__ import annotations

from collections.abc import Iterator

from hecopipe.pipeline.decoding import Array, check_array_bytes
from hecopipe.storage.files import PIECE_BYTES
from hecopipe.v1 import envelope_pb2


def array_parts(array: Array) -> Iterator[envelope_pb2.Array]:
    yield envelope_pb2.Array(shape=array.shape, dtype=array.dtype, data=array.data[:PIECE_BYTES])
    for start in range(PIECE_BYTES, len(array.data), PIECE_BYTES):
        yield envelope_pb2.Array(data=array.data[start : start + PIECE_BYTES])


class ArrayParts:
    def __init__(self) -> None:
        self._first: envelope_pb2.Array | None = None
        self._data = bytearray()

    def add(self, part: envelope_pb2.Array) -> None:
        self._first = self._first or part
        check_array_bytes(len(self._data) + len(part.data))
        self._data += part.data

    def joined(self) -> Array | None:
        first = self._first
        return Array(tuple(first.shape), first.dtype, bytes(self._data)) if first else None

"""Text and image examples as byte strings, the form in which workers receive them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import zstandard

from hecopipe.core.errors import PeerError
from hecopipe.data.batches import count_targets
from hecopipe.data.records import Records
from hecopipe.data.rows import TokenDataset, TokenSequence

_MAX_ROW_BYTES = 1 << 26


class Examples(Protocol):
    def __len__(self) -> int: ...

    def record(self, index: int) -> bytes: ...

    def targets(self, index: int) -> int:
        """Return how many predictions the row's loss sums over."""


@dataclass(frozen=True)
class TextExamples:
    rows: TokenDataset

    def __len__(self) -> int:
        return len(self.rows)

    def record(self, index: int) -> bytes:
        return zstandard.compress(np.array(self.rows[index], "<i4").tobytes())

    def targets(self, index: int) -> int:
        return count_targets([self.rows[index]])


def read_row(record: bytes) -> TokenSequence:
    if not 0 <= zstandard.frame_content_size(record) <= _MAX_ROW_BYTES:
        raise PeerError(f"a row of the data is damaged, or over {_MAX_ROW_BYTES:,} bytes")
    inputs, targets = np.frombuffer(zstandard.decompress(record), "<i4").reshape(2, -1).tolist()
    return TokenSequence(inputs, targets)


@dataclass(frozen=True)
class ImageExamples:
    files: Records
    rows: Sequence[tuple[int, int]]  # each row's file number and class

    def __len__(self) -> int:
        return len(self.rows)

    def record(self, index: int) -> bytes:
        number, label = self.rows[index]
        return struct.pack("<I", label) + self.files[number]

    def targets(self, index: int) -> int:
        return 1


def read_labelled_image(record: bytes) -> tuple[int, bytes]:
    return int.from_bytes(record[:4], "little"), record[4:]

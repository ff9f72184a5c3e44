"""Turning a flow's rows so that most of their variance lies in the first few columns.

The step stays what it would have been, and a rotation keeps lengths, so the rounding noise is no
larger however stale the rotation is: only the payload's size changes. A rotation travels inside
one payload and serves those after it, so a flow's payloads are decoded in order.
"""

from __future__ import annotations

import math
import struct

import torch

from hecopipe.codec import fixed
from hecopipe.codec.levels import read_bands, read_levels, write_bands, write_levels
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.sampling import some_rows
from hecopipe.codec.subspace import Subspace, forecast, max_directions, without_outliers

_HEADER = "<HBB"  # the rank, the rotation's number, and whether it follows
_MIN_ROWS = 16
_TRIAL_ROWS, _LEARNED_ROWS = 128, 256
# Rows between two reviews of the rotation: they double from the first to the second.
_FIRST_REVIEW_ROWS, _REVIEW_ROWS = 256, 4096
# A new rotation is expected to serve for as many rows as the old one has, and at least these.
_MIN_LIFE_ROWS = 4096


class Rotation:
    """A product of Householder reflections, which is orthogonal however coarsely they are sent.
    `mirrors` has a column for each: zero above the diagonal, and one on it whatever it says."""

    def __init__(self, mirrors: torch.Tensor, number: int) -> None:
        self.rank, self.number = mirrors.shape[1], number
        self._mirrors = mirrors.tril(-1).fill_diagonal_(1)
        # Q = I - V T V', where T is the inverse of this triangle.
        wide = self._mirrors.double()
        triangle = (wide.T @ wide).triu_()
        triangle.diagonal().div_(2)
        self._solved = torch.linalg.solve_triangular(triangle, wide.T, upper=True).float()

    def turn(self, rows: torch.Tensor) -> None:
        rows.addmm_(rows @ self._mirrors, self._solved, alpha=-1)

    def turn_back(self, rows: torch.Tensor) -> None:
        rows.addmm_(rows @ self._solved.T, self._mirrors.T, alpha=-1)


class Rotator:
    """The sender's memory of one flow."""

    def __init__(self) -> None:
        self._subspace, self._columns = Subspace(), 0
        self._rotation: Rotation | None = None
        self._directions: torch.Tensor | None = None  # which it turns into the first columns
        self._rows = self._replaced_at = 0
        self._review_at = _FIRST_REVIEW_ROWS

    def turn(self, scaled: torch.Tensor) -> tuple[int, bytes]:
        """In place. Returns the rank, and what tells the receiver."""
        rows, columns = scaled.shape
        self._columns = self._columns or columns
        if rows < _MIN_ROWS or not max_directions(columns) or columns != self._columns:
            return UNTURNED
        sample = without_outliers(some_rows(scaled, _LEARNED_ROWS))
        news = self._review(sample) if self._rows >= self._review_at else b""
        self._subspace.add(sample)  # only now: a rotation is judged on rows that it has not seen
        self._rows += rows
        if not (rotation := self._rotation):
            return UNTURNED
        rotation.turn(scaled)
        return rotation.rank, struct.pack(
            _HEADER, rotation.rank, rotation.number, bool(news)
        ) + news

    def _review(self, sample: torch.Tensor) -> bytes:
        """Replaces the rotation, if that saves more than sending the new one costs."""
        self._review_at = self._rows + min(self._rows, _REVIEW_ROWS)
        life_rows = max(self._rows - self._replaced_at, _MIN_LIFE_ROWS)
        trial, directions = some_rows(sample, _TRIAL_ROWS), self._subspace.directions()
        old = forecast(trial, directions[:, :0] if self._directions is None else self._directions)
        new = forecast(trial, directions)
        # At this fineness, one more bit for a direction would just be repaid over its life.
        scales = (new.strengths * (life_rows / 12)).clamp_min_(self._columns).sqrt_()
        cost_bits = self._columns * (scales * 4 / math.sqrt(self._columns)).log2_().cumsum(dim=0)
        gain_bits = (old.bits_per_row.min() - new.bits_per_row[1:]) * life_rows - cost_bits
        if not gain_bits.max() > 0:  # NaN too
            return b""
        rank = int(gain_bits.argmax()) + 1
        self._directions, scales = directions[:, :rank], scales[:rank]
        levels = (torch.geqrf(self._directions)[0].tril(-1) * scales).round_()
        number = (self._rotation.number + 1) % 256 if self._rotation else 0
        self._rotation, self._replaced_at = Rotation(levels / scales, number), self._rows
        return b"".join((fixed.write_values(scales, torch.float32), write_bands(levels)))


UNTURNED = 0, struct.pack(_HEADER, 0, 0, False)


def write_rotated(levels: torch.Tensor, rank: int) -> bytes:
    return write_bands(levels[:, :rank]) + write_levels(levels[:, rank:])


class Unrotator:
    """The receiver's memory of one flow."""

    def __init__(self) -> None:
        self._rotation: Rotation | None = None
        self._columns = 0

    def read(
        self, reader: Reader, rows: int, columns: int, device: torch.device
    ) -> tuple[torch.Tensor, Rotation | None]:
        """What `Rotator.turn` and `write_rotated` wrote: the levels, and how they were turned."""
        rank, number, follows = reader.unpack(_HEADER)
        if not rank:
            return read_levels(reader, rows, columns, device), None
        if rank > max_directions(columns):
            raise PayloadError(f"a rotation of rank {rank} for {columns} channels")
        if follows:
            scales = fixed.read_values(reader, rank, torch.float32, device)
            if not (scales >= 1).all():
                raise PayloadError("a rotation with a scale below one")
            mirrors = read_bands(reader, columns, rank, device).div_(scales)
            self._rotation, self._columns = Rotation(mirrors, number), columns
        known = self._rotation
        if not known or (known.rank, known.number, self._columns) != (rank, number, columns):
            raise PayloadError("it builds on an earlier one of its flow, which was not decoded")
        strong = read_bands(reader, rows, rank, device)
        return torch.cat((strong, read_levels(reader, rows, columns - rank, device)), dim=1), known

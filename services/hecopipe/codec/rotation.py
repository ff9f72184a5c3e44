"""Rotations that move most of the variance of a flow's rows into the first few columns.

A flow is a sequence of like tensors, such as one stage's activations. A rotation keeps lengths and
the quantizer's step, so a stale one costs bytes but adds no rounding noise. It is sent inside one
payload and used by those after it, so a flow's payloads must be decoded in order.
"""

from __future__ import annotations

import math
import struct

import torch

from hecopipe.codec import fixed
from hecopipe.codec.contexts import read_matrix, write_matrix
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.sampling import sample_rows
from hecopipe.codec.subspace import Subspace, clip_row_norms, estimate_rate, max_directions

_HEADER = "<HBB"  # the rank, the rotation's number, and whether the rotation itself follows
_UNROTATED = None, struct.pack(_HEADER, 0, 0, False)
_MIN_ROWS = 16
_TRIAL_ROWS, _LEARNED_ROWS = 128, 256
# Rows between attempts to update the rotation. The interval doubles up to the maximum.
_MIN_UPDATE_ROWS, _MAX_UPDATE_ROWS = 256, 4096
# A new rotation is expected to serve for as many rows as the old one has, and at least these.
_MIN_LIFETIME_ROWS = 4096


class Rotation:
    """Applies a product of Householder reflections, which is orthogonal however it is quantized.
    `reflectors` has a column for each; only the values below the diagonal are used."""

    def __init__(self, reflectors: torch.Tensor, number: int) -> None:
        self.columns, self.rank = reflectors.shape
        self.number = number
        self._reflectors = reflectors.tril(-1).fill_diagonal_(1)
        # Q = I - V T V', where T is the inverse of this triangle.
        wide = self._reflectors.cpu().double()
        triangle = (wide.T @ wide).triu_()
        triangle.diagonal().div_(2)
        self._solved = (
            torch.linalg.solve_triangular(triangle, wide.T, upper=True)
            .float()
            .to(reflectors.device)
        )

    def rotate(self, rows: torch.Tensor) -> None:
        rows.addmm_(rows @ self._reflectors, self._solved, alpha=-1)

    def rotate_back(self, rows: torch.Tensor) -> None:
        rows.addmm_(rows @ self._solved.T, self._reflectors.T, alpha=-1)


class Rotator:
    """Learns a rotation from one flow's tensors and applies it, on the sender's side."""

    def __init__(self) -> None:
        self._subspace, self._columns = Subspace(), 0
        self._rotation: Rotation | None = None
        self._in_use: torch.Tensor | None = None  # the directions that the rotation is for
        self._rows = self._replaced_at = 0
        self._update_at = _MIN_UPDATE_ROWS

    def expect_change(self) -> None:
        """Try a new rotation soon, since the rows are about to look different."""
        self._update_at = self._rows + 2 * _MIN_UPDATE_ROWS

    def rotate(self, scaled: torch.Tensor) -> tuple[Rotation | None, bytes]:
        """Rotate `scaled` in place. Return the rotation, and a header, which holds it if new."""
        rows, columns = scaled.shape
        self._columns = self._columns or columns
        if rows < _MIN_ROWS or not max_directions(columns) or columns != self._columns:
            return _UNROTATED
        sample = clip_row_norms(sample_rows(scaled, _LEARNED_ROWS))
        update = self._update_rotation(sample) if self._rows >= self._update_at else b""
        self._subspace.add(sample)  # only now: a rotation is judged on rows that it has not seen
        self._rows += rows
        if not (rotation := self._rotation):
            return _UNROTATED
        rotation.rotate(scaled)
        header = struct.pack(_HEADER, rotation.rank, rotation.number, bool(update))
        return rotation, header + update

    def _update_rotation(self, sample: torch.Tensor) -> bytes:
        """Replace the rotation if the saving repays sending it, and return the bytes to send."""
        self._update_at = self._rows + min(self._rows, _MAX_UPDATE_ROWS)
        lifetime_rows = max(self._rows - self._replaced_at, _MIN_LIFETIME_ROWS)
        trial, directions = sample_rows(sample, _TRIAL_ROWS), self._subspace.directions()
        old = estimate_rate(trial, directions[:, :0] if self._in_use is None else self._in_use)
        new = estimate_rate(trial, directions)
        # At these scales, one more bit for a direction would just be repaid over its lifetime.
        scales = (new.variance_ratios * (lifetime_rows / 12)).clamp_min_(self._columns).sqrt_()
        cost_bits = self._columns * (scales * 4 / math.sqrt(self._columns)).log2_().cumsum(dim=0)
        gain_bits = (old.bits_per_row.min() - new.bits_per_row[1:]) * lifetime_rows - cost_bits
        if not gain_bits.max() > 0:  # NaN too
            return b""
        rank = int(gain_bits.argmax()) + 1
        self._in_use, scales = directions[:, :rank], scales[:rank]
        levels = (torch.geqrf(self._in_use.cpu())[0].to(scales.device).tril(-1) * scales).round_()
        number = (self._rotation.number + 1) % 256 if self._rotation else 0
        self._rotation, self._replaced_at = Rotation(levels / scales, number), self._rows
        return b"".join((fixed.write_values(scales, torch.float32), write_matrix(levels)))


class Unrotator:
    """Keeps one flow's latest rotation, on the receiver's side."""

    def __init__(self) -> None:
        self._rotation: Rotation | None = None

    def read(self, reader: Reader, columns: int, device: torch.device) -> Rotation | None:
        """Read the header that `rotate` returned, and return the rotation that it names."""
        rank, number, follows = reader.unpack(_HEADER)
        if not rank:
            return None
        if rank > max_directions(columns):
            raise PayloadError(f"a rotation of rank {rank} is too large for {columns} channels")
        if follows:
            scales = fixed.read_values(reader, rank, torch.float32, device)
            if not (scales >= 1).all():
                raise PayloadError("its rotation has a scale below one")
            reflectors = read_matrix(reader, columns, rank, device).div_(scales)
            self._rotation = Rotation(reflectors, number)
        known = self._rotation
        if not known or (known.rank, known.number, known.columns) != (rank, number, columns):
            raise PayloadError("it builds on an earlier one of its flow, which was not decoded")
        return known

"""Stretching activations where the loss is sensitive, so that rounding noise goes elsewhere.

Noise costs the loss in proportion to the power of the gradients in its direction. The sender of a
flow of activations gets those gradients back. It scales each channel by their size, and then
stretches the few directions in which they are still largest. The receiver undoes both.
"""

from __future__ import annotations

import struct
from collections import deque

import torch

from hecopipe.codec.contexts import read_matrix, write_matrix
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.sampling import sample_rows
from hecopipe.codec.subspace import Subspace, clip_row_norms, max_directions

_HEADER = "<BB"  # the weighting's number, 0 for none, and whether the weighting itself follows
_SCALES_PER_OCTAVE, _MAX_OCTAVES = 4, 3
_MAX_STRETCH, _MIN_STRETCH = 8.0, 1.3
_SAMPLE_ROWS, _STEP_ROWS = 128, 512  # kept of each gradient, and of each step
# Rows of gradients before the first update. The interval grows fourfold, up to the maximum.
_FIRST_UPDATE_ROWS, _MAX_UPDATE_ROWS = 256, 16384
_LEARNED_ROWS, _MAX_STEPS_BEHIND = 3072, 2


class Weighting:
    """Multiplies rows by D (I + V V'), which has an inverse however D and V are quantized."""

    def __init__(self, levels: torch.Tensor, directions: torch.Tensor, number: int) -> None:
        """Take D as a row of levels, and the levels of V's columns as rows."""
        self.number, self.columns = number, levels.shape[1]
        self._scales = _scales(levels)
        self._directions = directions / _direction_scale(self.columns)
        wide = self._directions.cpu().double()
        inner = wide @ wide.T + torch.eye(len(wide), dtype=wide.dtype)
        self._solved = torch.linalg.solve_ex(inner, wide)[0].float().to(levels.device)

    def apply(self, rows: torch.Tensor) -> None:
        rows.mul_(self._scales)
        rows.addmm_(rows @ self._directions.T, self._directions)

    def undo(self, rows: torch.Tensor) -> None:
        rows.addmm_(rows @ self._directions.T, self._solved, alpha=-1).div_(self._scales)


class WeightingLearner:
    """Learns one flow's weighting from its gradients, on the side that sends the activations."""

    def __init__(self) -> None:
        self.weighting: Weighting | None = None
        self._offered: deque[tuple[int, torch.Tensor]] = deque()
        self._recent: list[torch.Tensor] = []
        self._rows, self._update_at = 0, _FIRST_UPDATE_ROWS

    def offer(self, gradient: torch.Tensor, step: int) -> None:
        """Keep some of a gradient's rows until `learn_before` is called for a later step."""
        self.learn_before(step - _MAX_STEPS_BEHIND)  # nothing piles up while the flow is uncoded
        taken = sum(len(rows) for each, rows in self._offered if each == step)
        if taken < _STEP_ROWS and max_directions(gradient.shape[-1]):
            self._offered.append((step, sample_rows(gradient.flatten(0, -2), _SAMPLE_ROWS)))

    def learn_before(self, step: int) -> None:
        while self._offered and self._offered[0][0] < step:
            self._rows += len(rows := self._offered.popleft()[1])
            self._recent.append(rows)
            while sum(each.shape[0] for each in self._recent) > _LEARNED_ROWS:
                del self._recent[0]

    def header(self) -> tuple[bytes, bool]:
        """Update the weighting if that is due. Return what to send, and whether it has changed."""
        update = self._update() if self._rows >= self._update_at else b""
        number = self.weighting.number if self.weighting else 0
        return struct.pack(_HEADER, number, bool(update)) + update, bool(update)

    def _update(self) -> bytes:
        rows = torch.cat(self._recent)
        self._update_at = self._rows + min(3 * self._rows, _MAX_UPDATE_ROWS)
        norms = rows.norm(dim=1)
        rows = rows[(norms > 0) & norms.isfinite()]  # padding has no gradient
        if len(rows) < _FIRST_UPDATE_ROWS // 4:
            return b""
        rows = clip_row_norms(rows / rows.norm(dim=1).median())
        octaves = rows.square().mean(dim=0, keepdim=True).clamp_min_(1e-12).log2_().div_(2)
        octaves = (octaves - octaves.median()).clamp_(-_MAX_OCTAVES, _MAX_OCTAVES)
        levels = octaves.mul_(_SCALES_PER_OCTAVE).round_()
        directions = _stretched_directions(rows.div_(_scales(levels)))
        number = self.weighting.number % 255 + 1 if self.weighting else 1
        self.weighting = Weighting(levels, directions, number)
        return struct.pack("<B", len(directions)) + write_matrix(torch.cat((levels, directions)))


def read_weighting(
    reader: Reader, known: Weighting | None, columns: int, device: torch.device
) -> Weighting | None:
    """Return the weighting that a payload uses: the `known` one, or one that it brings."""
    number, follows = reader.unpack(_HEADER)
    if follows:
        (rank,) = reader.unpack("<B")
        if rank > max_directions(columns):
            raise PayloadError(f"a weighting of rank {rank} is too large for {columns} channels")
        levels = read_matrix(reader, 1 + rank, columns, device)
        return Weighting(levels[:1], levels[1:], number)
    if (known.number if known else 0) != number or (known and known.columns != columns):
        raise PayloadError("it builds on an earlier one of its flow, which was not decoded")
    return known


def _stretched_directions(rows: torch.Tensor) -> torch.Tensor:
    """Return the levels of V. Sizes are taken from rows that the directions were not fitted to."""
    (fitted, unseen), subspace = rows.tensor_split([3 * len(rows) // 4]), Subspace()
    subspace.add(fitted)
    directions = subspace.directions()[:, : max_directions(rows.shape[1]) // 2]
    powers = (unseen @ directions).square_().mean(dim=0)
    others = (unseen.square().sum(dim=1).mean() - powers.sum()) / (rows.shape[1] - len(powers))
    stretches = (powers / others.clamp_min(1e-12)).sqrt_().clamp_max_(_MAX_STRETCH)
    chosen = (directions * (stretches - 1).clamp_min_(0).sqrt_()).T[stretches > _MIN_STRETCH]
    return chosen.mul(_direction_scale(rows.shape[1])).round_()


def _scales(levels: torch.Tensor) -> torch.Tensor:
    return (levels / _SCALES_PER_OCTAVE).clamp_(-_MAX_OCTAVES, _MAX_OCTAVES).exp2_()


def _direction_scale(columns: int) -> float:
    """Return the levels per unit at which rounding turns a direction by about a tenth."""
    return float(2 * columns**0.5)

"""Tracking the principal directions of a flow's rows, and estimating the bits that they save.

Rows are in units of the quantizer's step. The codec factorizes on the CPU, since some Jetson
builds of torch cannot load cuSOLVER, and MPS has no fp64.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

_MAX_DIRECTIONS, _MIN_COLUMNS, _MAX_COLUMNS = 64, 32, 1 << 15
_KEPT_ROWS_PER_COLUMN, _MAX_KEPT_VALUES = 4, 1 << 22
_MAX_NORM_RATIO = 2.0  # of a row's norm to the median norm


def max_directions(columns: int) -> int:
    """Return the highest rank whose savings are worth its arithmetic; 0 means no rotation."""
    return min(columns // 4, _MAX_DIRECTIONS) if _MIN_COLUMNS <= columns <= _MAX_COLUMNS else 0


def clip_row_norms(rows: torch.Tensor) -> torch.Tensor:
    """Scale down outlier rows, which may be thousands of times larger but cost few more bits."""
    norms = rows.norm(dim=1, keepdim=True).clamp_min_(1e-6)
    return rows.mul(norms.clamp_max(_MAX_NORM_RATIO * norms.median().clamp_min(1.0)) / norms)


class Subspace:
    """Runs orthogonal iteration on the latest rows, without forming their covariance matrix."""

    def __init__(self) -> None:
        self._recent: list[torch.Tensor] = []
        self._directions: torch.Tensor | None = None

    def add(self, rows: torch.Tensor) -> None:
        self._recent.append(rows)
        columns = rows.shape[1]
        enough = min(_KEPT_ROWS_PER_COLUMN * columns, _MAX_KEPT_VALUES // columns)
        while sum(each.shape[0] for each in self._recent[1:]) > enough:
            del self._recent[0]

    def directions(self) -> torch.Tensor:
        """Refine and return the directions as orthonormal columns, the highest variance first."""
        rows, directions, rounds = torch.cat(self._recent), self._directions, 1
        if directions is None:
            shape, generator = (rows.shape[1], max_directions(rows.shape[1])), torch.Generator()
            directions, rounds = torch.randn(shape, generator=generator).to(rows.device), 3
        for _ in range(rounds):
            # The second term keeps old directions where the rows are too few to say.
            moved = rows.T @ (rows @ directions) + directions
            directions = torch.linalg.qr(moved.cpu())[0].to(rows.device)
        self._directions = directions
        return directions


class RateEstimate(NamedTuple):
    bits_per_row: torch.Tensor  # at each rank, from 0 up
    variance_ratios: torch.Tensor  # each direction's variance over a residual column's


def estimate_rate(rows: torch.Tensor, directions: torch.Tensor) -> RateEstimate:
    squares = torch.nn.functional.pad((rows @ directions).square_(), (1, 0))
    powers = squares.mean(dim=0)
    others = rows.shape[1] - torch.arange(len(powers), device=rows.device)
    left = rows.square().sum(dim=1, keepdim=True) - squares.cumsum(dim=1)
    left = left.clamp_min_(0).div_(others)
    bits_per_row = others * _bits(left).mean(dim=0) + _bits(powers).cumsum(dim=0)
    return RateEstimate(bits_per_row, powers[1:] / (left[:, -1].mean() + 1 / 17))


def _bits(variance: torch.Tensor) -> torch.Tensor:
    """Return the approximate entropy, in bits, of a rounded Gaussian with this variance."""
    return torch.log1p(2 * math.pi * math.e * variance) / math.log(4)

"""Matrices of whole numbers, held as floats on any device, to bytes and back."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import torch

from hecopipe.codec import entropy
from hecopipe.codec.payload import Reader

_BAND_STARTS = (0, 6, 24, 96)


def write_levels(levels: torch.Tensor) -> bytes:
    return entropy.write_integers(levels.cpu().numpy())


def read_levels(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    levels = torch.from_numpy(entropy.read_integers(reader, rows * columns))
    return levels.to(device).view(rows, columns)


def write_bands(levels: torch.Tensor) -> bytes:
    """For columns that get ever smaller: each band of them has a code of its own."""
    return b"".join(write_levels(levels[:, start:end]) for start, end in _bands(levels.shape[1]))


def read_bands(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    bands = [read_levels(reader, rows, end - start, device) for start, end in _bands(columns)]
    return torch.cat(bands, dim=1)


def _bands(columns: int) -> Iterable[tuple[int, int]]:
    return pairwise((*(start for start in _BAND_STARTS if start < columns), columns))

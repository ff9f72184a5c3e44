"""Deterministic sampling of a tensor's rows or values."""

from __future__ import annotations

import math
from functools import lru_cache

import torch


@lru_cache(maxsize=64)
def spread_indices(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Return up to `count` indices below `size`, with a stride that aliases no row or channel."""
    if size <= count:
        return torch.arange(size, device=device)
    golden = int(size * 0.6180339887)
    stride = next(each for each in range(golden, 2 * size) if math.gcd(each, size) == 1)
    return torch.arange(count, device=device) * stride % size


def sample_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    return matrix.index_select(0, spread_indices(len(matrix), count, matrix.device))

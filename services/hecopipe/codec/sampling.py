"""Looking at part of a tensor."""

from __future__ import annotations

import math
from functools import lru_cache

import torch


@lru_cache(maxsize=64)
def spread(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Up to `count` indices below `size`, in no rhythm that rows or channels could share."""
    if size <= count:
        return torch.arange(size, device=device)
    golden = int(size * 0.6180339887)
    stride = next(each for each in range(golden, 2 * size) if math.gcd(each, size) == 1)
    return torch.arange(count, device=device) * stride % size


def some_rows(matrix: torch.Tensor, count: int) -> torch.Tensor:
    return matrix.index_select(0, spread(len(matrix), count, matrix.device))

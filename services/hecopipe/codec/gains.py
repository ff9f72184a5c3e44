"""Undoing the shrinkage of coarsely rounded activations, with a gain for each row.

Rounding takes small values to zero, so a row arrives weaker than it was. Training would learn to
make up for that, and overshoot once nothing is rounded. With the gain the error is uncorrelated
with the row, as in EDEN (Vargaftik and others, 2022).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from hecopipe.codec.payload import Reader

_CODES_PER_UNIT, _MAX_CODE = 32, 15
_LARGE_LEVEL = 8  # from here on a level is accurate, and is left alone


def write_gains(scaled: torch.Tensor, levels: torch.Tensor, is_exempt: Sequence[bool]) -> bytes:
    """Return four bits for each row. An exempt row is mostly earlier noise, and gets no gain."""
    small = scaled * (levels.abs() < _LARGE_LEVEL)
    dot = torch.linalg.vecdot
    gains = dot(small, small).div_(dot(small, levels).clamp_min_(1e-6)).cpu().numpy()
    codes = np.rint((gains - 1) * _CODES_PER_UNIT).clip(0, _MAX_CODE).astype(np.uint8)
    codes[is_exempt] = 0
    pairs = np.pad(codes, (0, len(codes) % 2)).reshape(-1, 2)
    return bytes(pairs[:, 0] | pairs[:, 1] << 4)


def apply_gains(levels: torch.Tensor, reader: Reader) -> None:
    pairs = np.frombuffer(reader.take(-(-len(levels) // 2)), np.uint8)
    codes = np.stack((pairs & _MAX_CODE, pairs >> 4), axis=1).reshape(-1, 1)[: len(levels)]
    extra = torch.from_numpy(codes).to(levels.device, torch.float32).div_(_CODES_PER_UNIT)
    levels.addcmul_(levels * (levels.abs() < _LARGE_LEVEL), extra)

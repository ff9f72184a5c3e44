"""Weight updates for workers, as integer moves on a lattice.

Workers compute with the weights rounded to multiples of a step, and are sent how many steps each
moved. So what one update rounds away is in the next, all workers have the same bits whichever
updates they missed, and any older version is a base for the newest. Each operation is a single
IEEE one, which every device rounds alike.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from hecopipe.codec import fixed, uniform
from hecopipe.codec.entropy import read_levels, write_levels
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.vectors import paired, pieces_of

_MAX_LEVEL = 2.0**22  # fp32 holds these, and their differences, exactly


def step_for(change: torch.Tensor, weights: torch.Tensor, bits: float) -> float:
    """Return the lattice spacing at which `change` costs `bits` per value."""
    return _as_fp32(uniform.dithered_step(change.unsqueeze(0), uniform.peak_of(weights), bits))


def finer(step: float, weights: torch.Tensor, bits: float) -> float:
    return _as_fp32(max(step / 2**bits, uniform.min_step(uniform.peak_of(weights))))


def snap(weights: torch.Tensor, step: float) -> torch.Tensor:
    return _levels(weights, step).mul_(step)


def checksum(weights: torch.Tensor) -> int:
    value = 0
    for piece in pieces_of(weights):
        value = zlib.crc32(fixed.write_values(piece, torch.float32), value)
    return value


def encode_move(old: torch.Tensor | None, new: torch.Tensor, step: float) -> tuple[bytes, ...]:
    """Encode the move to `new`, which must be on the lattice unless `step` is 0.
    If `old` is None, the payloads apply to any weights."""
    bases = [None] * len(pieces_of(new)) if old is None else pieces_of(old)
    return tuple(_encode(base, to, step) for base, to in zip(bases, pieces_of(new), strict=True))


def apply_move(weights: torch.Tensor, payloads: Sequence[bytes]) -> None:
    for piece, payload in paired(weights, payloads):
        reader = Reader(payload)
        step, has_base = reader.unpack("<f?")
        if not 0 <= step < math.inf:
            raise PayloadError(f"its lattice spacing of {step} is negative or not finite")
        if step:
            levels = read_levels(reader, 1, len(piece), piece.device).flatten()
            piece.copy_(levels.add_(_levels(piece, step) if has_base else 0).mul_(step))
        else:
            piece.copy_(fixed.read_values(reader, len(piece), torch.float32, piece.device))
        reader.finish()


def _encode(old: torch.Tensor | None, new: torch.Tensor, step: float) -> bytes:
    if step:
        levels = _levels(new, step)
        move = levels if old is None else levels - _levels(old, step)
        if max(levels.abs().max(), move.abs().max()) <= _MAX_LEVEL:
            return struct.pack("<f?", step, old is not None) + write_levels(move)
    return struct.pack("<f?", 0, False) + fixed.write_values(new, torch.float32)


def _levels(weights: torch.Tensor, step: float) -> torch.Tensor:
    # Adding zero makes -0.0 the 0.0 that a receiver gets.
    return (weights * _as_fp32(1 / step)).round_().add_(0.0)


def _as_fp32(value: float) -> float:
    return float(np.float32(value))

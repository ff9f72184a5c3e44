"""The adaptive codec: one uniform step for the whole tensor, and no clipping.

Activations have channels with a large constant offset, and a few values thousands of times the
typical one. They are centred per channel and rounded to nearest. Gradients are summed over many
tokens and steps, where noise averages out and bias does not, so they are rounded at random.
All matrices here are (tokens, channels).
"""

from __future__ import annotations

import math
import struct

import numpy as np
import torch
from numpy.typing import NDArray

from hecopipe.codec import entropy
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.rate import step_for_rate

_SAMPLE_VALUES = 16384
_MEDIAN_ROWS = 63
_CENTRES_PER_STEP = 4
# What Huffman's whole-bit codes add to the values' entropy.
_CODER_LOSS_BITS = 0.03
# Plain random rounding of x has a variance near |x| * step, and with the dither taken out again
# step^2 / 12. So taking it out pays for tokens above about a tenth of a step.
_SUBTRACT_ABOVE_STEPS = 0.1


def write_centred(matrix: torch.Tensor, peak: float, bits: float) -> bytes:
    rows = len(matrix)
    centre = matrix[_spread(rows, _MEDIAN_ROWS, matrix.device)].median(dim=0).values
    if rows < 8:
        centre.zero_()  # it would cost more than it saves
    budget = (bits - _CODER_LOSS_BITS) * rows / (rows + 1)  # the centres cost about one more row
    step = step_for_rate(_sample(matrix - centre), 0.0, budget, _least_step(peak))
    centre = (centre * (_CENTRES_PER_STEP / step)).round_()
    levels = torch.add(centre / -_CENTRES_PER_STEP, matrix, alpha=1 / step).round_()
    return struct.pack("<f", step) + _write_levels(centre) + _write_levels(levels)


def read_centred(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    step = read_step(reader)
    centre = _read_levels(reader, 1, columns, device)
    levels = _read_levels(reader, rows, columns, device)
    return levels.add_(centre, alpha=1 / _CENTRES_PER_STEP).mul_(step)


def write_dithered(matrix: torch.Tensor, peak: float, bits: float, seed: int) -> bytes:
    sample = _sample(matrix)
    # Not the real dither: a step that depended on it would bias the rounding.
    trial_dither = _dither(0, sample.size)
    step = step_for_rate(sample, trial_dither, bits - _CODER_LOSS_BITS, _least_step(peak))
    dither = torch.from_numpy(_dither(seed, matrix.numel())).to(matrix.device).view(matrix.shape)
    levels = dither.add_(matrix, alpha=1 / step).round_()
    subtract = matrix.abs().mean(dim=1) > _SUBTRACT_ABOVE_STEPS * step
    flags = np.packbits(subtract.cpu().numpy()).tobytes()
    return struct.pack("<fQ", step, seed) + flags + _write_levels(levels)


def read_dithered(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    step = read_step(reader)
    (seed,) = reader.unpack("<Q")
    flags = np.unpackbits(np.frombuffer(reader.take(-(-rows // 8)), np.uint8), count=rows)
    levels = _read_levels(reader, rows, columns, device)
    dither = torch.from_numpy(_dither(seed, rows * columns)).to(device).view(rows, columns)
    subtract = torch.from_numpy(flags).to(device, torch.float32).unsqueeze(1)
    return levels.addcmul_(dither, subtract, value=-1).mul_(step)


def _dither(seed: int, count: int) -> NDArray[np.float32]:
    """Uniform in (-1/2, 1/2). PCG64's raw stream is the same on every machine and version."""
    words = np.random.PCG64(seed).random_raw(-(-count // 4)).astype("<u8", copy=False)
    dither: NDArray[np.float32] = words.view("<i2")[:count].astype(np.float32)
    dither += 0.5
    dither *= 2.0**-16
    return dither


def _least_step(peak: float) -> float:
    """Keeps levels within the integers that fp32 holds exactly."""
    return max(peak * 2.0**-21, 1e-36)


def _spread(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Up to `count` indices below `size`, in no rhythm that rows or channels could share."""
    if size <= count:
        return torch.arange(size, device=device)
    golden = int(size * 0.6180339887)
    stride = next(each for each in range(golden, 2 * size) if math.gcd(each, size) == 1)
    return torch.arange(count, device=device) * stride % size


def _sample(matrix: torch.Tensor) -> NDArray[np.float32]:
    return matrix.take(_spread(matrix.numel(), _SAMPLE_VALUES, matrix.device)).cpu().numpy()


def _write_levels(levels: torch.Tensor) -> bytes:
    return entropy.write_integers(levels.to(torch.int32).cpu().numpy())


def _read_levels(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    levels = torch.from_numpy(entropy.read_integers(reader, rows * columns))
    return levels.to(device).view(rows, columns).float()


def read_step(reader: Reader) -> float:
    (step,) = reader.unpack("<f")
    if not 0 < step < math.inf:
        raise PayloadError(f"a step of {step}")
    return float(step)

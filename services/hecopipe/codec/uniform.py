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

from hecopipe.codec.entropy import read_levels, write_levels
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.rate import step_for_rate
from hecopipe.codec.rotation import UNROTATED, Rotator, Unrotator, write_rotated
from hecopipe.codec.sampling import sample_rows, spread_indices

_SAMPLE_VALUES = 8192
_MEDIAN_ROWS = 47
_CENTRES_PER_STEP = 4
# What Huffman's whole-bit codes add to the values' entropy.
_CODER_LOSS_BITS = 0.03
# Plain random rounding of x has a variance near |x| * step, and with the dither taken out again
# step^2 / 12. So taking it out pays for tokens above about a tenth of a step.
_SUBTRACT_ABOVE_STEPS = 0.1


def write_centred(matrix: torch.Tensor, peak: float, bits: float, rotator: Rotator | None) -> bytes:
    rows = len(matrix)
    centre = sample_rows(matrix, _MEDIAN_ROWS).median(dim=0).values
    if rows < 8:
        centre.zero_()  # it would cost more than it saves
    budget = (bits - _CODER_LOSS_BITS) * rows / (rows + 1)  # the centres cost about one more row
    step = step_for_rate(_sample(matrix, centre), 0.0, budget, min_step(peak))
    centre = (centre * (_CENTRES_PER_STEP / step)).round_()
    scaled = torch.add(centre / -_CENTRES_PER_STEP, matrix, alpha=1 / step)
    rank, header = rotator.rotate(scaled) if rotator else UNROTATED
    levels = write_rotated(scaled.round_(), rank)
    return struct.pack("<f", step) + write_levels(centre) + header + levels


def read_centred(
    reader: Reader, rows: int, columns: int, device: torch.device, unrotator: Unrotator
) -> torch.Tensor:
    step = read_step(reader)
    centre = read_levels(reader, 1, columns, device)
    scaled, rotation = unrotator.read(reader, rows, columns, device)
    if rotation:
        rotation.rotate_back(scaled)
    return scaled.add_(centre, alpha=1 / _CENTRES_PER_STEP).mul_(step)


def dithered_step(matrix: torch.Tensor, peak: float, bits: float) -> float:
    sample = _sample(matrix)
    # Not the real dither: a step that depended on it would bias the rounding.
    trial_dither = _dither(0, sample.size)
    return step_for_rate(sample, trial_dither, bits - _CODER_LOSS_BITS, min_step(peak))


def write_dithered(
    matrix: torch.Tensor, peak: float, bits: float, seed: int, rotator: Rotator | None
) -> bytes:
    step = dithered_step(matrix, peak, bits)
    scaled = matrix / step
    rank, header = rotator.rotate(scaled) if rotator else UNROTATED
    subtract = scaled.abs().mean(dim=1) > _SUBTRACT_ABOVE_STEPS
    flags = np.packbits(subtract.cpu().numpy()).tobytes()
    dither = torch.from_numpy(_dither(seed, matrix.numel())).to(matrix.device).view(matrix.shape)
    levels = write_rotated(dither.add_(scaled).round_(), rank)
    return struct.pack("<fQ", step, seed) + flags + header + levels


def read_dithered(
    reader: Reader, rows: int, columns: int, device: torch.device, unrotator: Unrotator
) -> torch.Tensor:
    step = read_step(reader)
    (seed,) = reader.unpack("<Q")
    flags = np.unpackbits(np.frombuffer(reader.take(-(-rows // 8)), np.uint8), count=rows)
    scaled, rotation = unrotator.read(reader, rows, columns, device)
    dither = torch.from_numpy(_dither(seed, rows * columns)).to(device).view(rows, columns)
    subtract = torch.from_numpy(flags).to(device, torch.float32).unsqueeze(1)
    scaled.addcmul_(dither, subtract, value=-1)
    if rotation:
        rotation.rotate_back(scaled)
    return scaled.mul_(step)


def _dither(seed: int, count: int) -> NDArray[np.float32]:
    """Return noise uniform in (-1/2, 1/2), from PCG64's raw stream, which is alike everywhere."""
    words = np.random.PCG64(seed).random_raw(-(-count // 4)).astype("<u8", copy=False)
    dither: NDArray[np.float32] = words.view("<i2")[:count].astype(np.float32)
    dither += 0.5
    dither *= 2.0**-16
    return dither


def peak_of(values: torch.Tensor) -> float:
    return float(torch.stack(values.aminmax()).abs().max())


def min_step(peak: float) -> float:
    """Return the finest step that keeps levels within the integers that fp32 holds exactly."""
    return max(peak * 2.0**-21, 1e-36)


def _sample(matrix: torch.Tensor, centre: torch.Tensor | None = None) -> NDArray[np.float32]:
    indices = spread_indices(matrix.numel(), _SAMPLE_VALUES, matrix.device)
    values = matrix.take(indices)
    return (values if centre is None else values - centre[indices % len(centre)]).cpu().numpy()


def read_step(reader: Reader) -> float:
    (step,) = reader.unpack("<f")
    if not 0 < step < math.inf:
        raise PayloadError(f"its quantizer step is {step}, and must be finite and positive")
    return float(step)

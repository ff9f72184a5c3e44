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

from hecopipe.codec.levels import read_levels, write_levels
from hecopipe.codec.payload import PayloadError, Reader
from hecopipe.codec.rate import step_for_rate
from hecopipe.codec.rotation import UNTURNED, Rotator, Unrotator, write_rotated
from hecopipe.codec.sampling import some_rows, spread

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
    centre = some_rows(matrix, _MEDIAN_ROWS).median(dim=0).values
    if rows < 8:
        centre.zero_()  # it would cost more than it saves
    budget = (bits - _CODER_LOSS_BITS) * rows / (rows + 1)  # the centres cost about one more row
    step = step_for_rate(_sample(matrix, centre), 0.0, budget, min_step(peak))
    centre = (centre * (_CENTRES_PER_STEP / step)).round_()
    scaled = torch.add(centre / -_CENTRES_PER_STEP, matrix, alpha=1 / step)
    rank, turn = rotator.turn(scaled) if rotator else UNTURNED
    levels = write_rotated(scaled.round_(), rank)
    return struct.pack("<f", step) + write_levels(centre) + turn + levels


def read_centred(
    reader: Reader, rows: int, columns: int, device: torch.device, unrotator: Unrotator
) -> torch.Tensor:
    step = read_step(reader)
    centre = read_levels(reader, 1, columns, device)
    scaled, rotation = unrotator.read(reader, rows, columns, device)
    if rotation:
        rotation.turn_back(scaled)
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
    rank, turn = rotator.turn(scaled) if rotator else UNTURNED
    subtract = scaled.abs().mean(dim=1) > _SUBTRACT_ABOVE_STEPS
    flags = np.packbits(subtract.cpu().numpy()).tobytes()
    dither = torch.from_numpy(_dither(seed, matrix.numel())).to(matrix.device).view(matrix.shape)
    levels = write_rotated(dither.add_(scaled).round_(), rank)
    return struct.pack("<fQ", step, seed) + flags + turn + levels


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
        rotation.turn_back(scaled)
    return scaled.mul_(step)


def _dither(seed: int, count: int) -> NDArray[np.float32]:
    """Uniform in (-1/2, 1/2). PCG64's raw stream is the same on every machine and version."""
    words = np.random.PCG64(seed).random_raw(-(-count // 4)).astype("<u8", copy=False)
    dither: NDArray[np.float32] = words.view("<i2")[:count].astype(np.float32)
    dither += 0.5
    dither *= 2.0**-16
    return dither


def peak_of(values: torch.Tensor) -> float:
    return float(torch.stack(values.aminmax()).abs().max())


def min_step(peak: float) -> float:
    """Keeps levels within the integers that fp32 holds exactly."""
    return max(peak * 2.0**-21, 1e-36)


def _sample(matrix: torch.Tensor, centre: torch.Tensor | None = None) -> NDArray[np.float32]:
    places = spread(matrix.numel(), _SAMPLE_VALUES, matrix.device)
    values = matrix.take(places)
    return (values if centre is None else values - centre[places % len(centre)]).cpu().numpy()


def read_step(reader: Reader) -> float:
    (step,) = reader.unpack("<f")
    if not 0 < step < math.inf:
        raise PayloadError(f"a step of {step}")
    return float(step)

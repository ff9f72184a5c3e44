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
from hecopipe.codec.sampling import sample_rows, spread_indices

_SAMPLE_VALUES = 8192
_MEDIAN_ROWS = 47
_CENTRES_PER_STEP = 4
# What Huffman's whole-bit codes add to the values' entropy.
_CODER_LOSS_BITS = 0.03
# Plain random rounding of x has a variance near |x| * step, and with the dither taken out again
# step^2 / 12. So taking it out pays for tokens above about a tenth of a step.
_SUBTRACT_ABOVE_STEPS = 0.1


def centred_step(matrix: torch.Tensor, peak: float, bits: float) -> tuple[float, torch.Tensor]:
    """Return the step at which the centred values take `bits`, and each channel's centre."""
    rows = len(matrix)
    centre = sample_rows(matrix, _MEDIAN_ROWS).median(dim=0).values
    if rows < 8:
        centre.zero_()  # it would cost more than it saves
    budget = (bits - _CODER_LOSS_BITS) * rows / (rows + 1)  # the centres cost about one more row
    return step_for_rate(_sample(matrix, centre), 0.0, budget, min_step(peak)), centre


def write_mean(matrix: torch.Tensor, step: float) -> tuple[bytes, torch.Tensor]:
    """Return the bytes of the usual rows' mean, and the mean that `read_mean` will return.

    A median would not lie in the rows' few directions, and so would spoil their rotation.
    """
    rows, spacing = sample_rows(matrix, _MEDIAN_ROWS), step / _CENTRES_PER_STEP
    peaks = rows.abs().amax(dim=1)
    centre = rows[peaks <= 2 * peaks.median()].mean(dim=0)
    levels = (centre / spacing).round_()
    return struct.pack("<f", spacing) + write_levels(levels), levels * spacing


def read_mean(reader: Reader, columns: int, device: torch.device) -> torch.Tensor:
    spacing = read_step(reader)
    return read_levels(reader, 1, columns, device).mul_(spacing)


def write_centred(matrix: torch.Tensor, peak: float, bits: float) -> bytes:
    step, centre = centred_step(matrix, peak, bits)
    centre = (centre * (_CENTRES_PER_STEP / step)).round_()
    scaled = torch.add(centre / -_CENTRES_PER_STEP, matrix, alpha=1 / step)
    return struct.pack("<f", step) + write_levels(centre) + write_levels(scaled.round_())


def read_centred(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    step = read_step(reader)
    centre = read_levels(reader, 1, columns, device)
    scaled = read_levels(reader, rows, columns, device)
    return scaled.add_(centre, alpha=1 / _CENTRES_PER_STEP).mul_(step)


def dithered_step(matrix: torch.Tensor, peak: float, bits: float) -> float:
    sample = _sample(matrix)
    # Not the real dither: a step that depended on it would bias the rounding.
    trial_dither = _dither(0, sample.size)
    return step_for_rate(sample, trial_dither, bits - _CODER_LOSS_BITS, min_step(peak))


class Dither:
    """The noise that makes rounding unbiased, and the rows from which it is taken out again."""

    def __init__(self, step: float, seed: int, subtracted: NDArray[np.bool_], columns: int) -> None:
        self.step, self._seed, self._subtracted = step, seed, subtracted
        self.values = _dither(seed, len(subtracted) * columns).reshape(-1, columns)

    @classmethod
    def for_rows(cls, scaled: torch.Tensor, step: float, seed: int) -> Dither:
        subtracted = scaled.abs().mean(dim=1) > _SUBTRACT_ABOVE_STEPS
        return cls(step, seed, subtracted.cpu().numpy(), scaled.shape[1])

    @classmethod
    def read(cls, reader: Reader, rows: int, columns: int) -> Dither:
        step, (seed,) = read_step(reader), reader.unpack("<Q")
        flags = np.unpackbits(np.frombuffer(reader.take(-(-rows // 8)), np.uint8), count=rows)
        return cls(step, seed, flags.view(np.bool_), columns)

    def header(self) -> bytes:
        return struct.pack("<fQ", self.step, self._seed) + np.packbits(self._subtracted).tobytes()

    def round(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.add_(torch.from_numpy(self.values).to(scaled.device)).round_()

    def variances(self, levels: torch.Tensor) -> torch.Tensor:
        """Return the variance of the noise in each row, as the receiver can estimate it."""
        flags = torch.from_numpy(self._subtracted).to(levels.device)
        return levels.square().mean(dim=1).masked_fill_(flags, 1 / 12).mul_(self.step**2)

    def subtract(self, levels: torch.Tensor) -> torch.Tensor:
        flags = torch.from_numpy(self._subtracted).to(levels.device, torch.float32).unsqueeze(1)
        return levels.addcmul_(torch.from_numpy(self.values).to(levels.device), flags, value=-1)


def write_dithered(matrix: torch.Tensor, peak: float, bits: float, seed: int) -> bytes:
    step = dithered_step(matrix, peak, bits)
    dither = Dither.for_rows(scaled := matrix / step, step, seed)
    return dither.header() + write_levels(dither.round(scaled))


def read_dithered(reader: Reader, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    dither = Dither.read(reader, rows, columns)
    return dither.subtract(read_levels(reader, rows, columns, device)).mul_(dither.step)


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

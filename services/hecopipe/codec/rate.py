"""The search for the quantizer step that meets a target in bits per value."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

_TOLERANCE_BITS = 0.01
_MAX_TRIES = 12
# Beyond this many steps a value is an outlier, whose size says nothing about the rate.
_COUNTED_LEVELS = 1 << 14


def step_for_rate(
    sample: NDArray[np.float32], dither: NDArray[np.float32] | float, bits: float, min_step: float
) -> float:
    """Return the step, at least `min_step`, at which the rounded sample's entropy is `bits`.

    The search starts from the median magnitude, and entropy itself hardly notices an outlier, so
    a few huge values do not coarsen the step for all the others.
    """
    magnitudes = np.abs(sample[sample != 0])
    if not magnitudes.size:
        return min_step
    typical = float(np.median(magnitudes[:: max(1, magnitudes.size // 512)]))
    floor = math.log2(min_step)
    too_fine, too_coarse = -math.inf, math.inf
    log_step = max(floor, math.log2(6.1 * typical) - bits)  # exact for a Gaussian at a high rate
    for _ in range(_MAX_TRIES):
        entropy = _entropy(sample * np.float32(2.0**-log_step) + dither)
        if abs(entropy - bits) < _TOLERANCE_BITS or (entropy < bits and log_step == floor):
            break
        if entropy > bits:
            too_fine = log_step
        else:
            too_coarse = log_step
        # Halving the step costs one bit at high rates, and less at low ones.
        log_step = max(floor, log_step + (entropy - bits) / min(1.0, 0.2 + 0.3 * bits))
        if not too_fine < log_step < too_coarse:
            log_step = (too_fine + too_coarse) / 2
    return float(np.float32(2.0**log_step))


def _entropy(scaled: NDArray[np.floating]) -> float:
    levels = np.rint(scaled).clip(-_COUNTED_LEVELS, _COUNTED_LEVELS).astype(np.intp)
    counts = np.bincount(levels - levels.min())
    shares = counts[counts > 0] / levels.size
    # The second term is Miller and Madow's correction for a sample's missing rare values.
    return float(-(shares * np.log2(shares)).sum() + 0.72 * (shares.size - 1) / levels.size)

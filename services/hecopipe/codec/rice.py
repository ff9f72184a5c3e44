"""Entropy coding of small numbers in groups that each have their own distribution.

Each number is a series of decisions: is it over 0, is it over 1, and so on. Within a group, the
rarer outcome of a decision is coded by its run lengths, with a Golomb-Rice code. That takes far
less than a bit where most numbers are 0, and a group costs a count for each decision, where a
Huffman table would cost a hundred bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecopipe.codec.bits import BitReader, BitWriter, Integers, bit_lengths, differences
from hecopipe.codec.payload import PayloadError

# The numbers that are left after this many decisions, or once they are this few, are spelt out.
_MAX_DECISIONS, _FEW = 12, 96
_MAX_WIDTH = 30


def write_groups(out: BitWriter, numbers: NDArray[Any], sizes: Integers) -> None:
    """Write numbers from 0 to 2^30 - 1, of which each of `sizes` in turn are a group."""
    decided = 0
    while decided < _MAX_DECISIONS and len(numbers) > _FEW:
        sizes, is_over = sizes[sizes > 0], numbers > decided
        ends, (over,) = sizes.cumsum(), is_over.nonzero()
        starts, counts = ends - sizes, differences(over.searchsorted(ends))
        out.fields(counts, bit_lengths(sizes))
        is_usual, rare, widths = _model(counts, sizes)
        places = (is_over ^ is_usual.repeat(sizes)).nonzero()[0] if is_usual.any() else over
        runs, firsts = differences(places) - 1, (rare.cumsum() - rare)[rare > 0]
        runs[firsts] = places[firsts] - starts[rare > 0]
        out.unary(runs >> widths)
        out.fields(runs, widths)
        numbers, sizes, decided = numbers[over], counts, decided + 1
    rest = numbers.astype(np.int64) - decided + 1
    widths = bit_lengths(rest) - 1  # Elias's gamma code
    out.unary(widths)
    out.fields(rest, widths)


def read_groups(source: BitReader, sizes: Integers) -> NDArray[np.int32]:
    overs: list[Integers] = []
    lengths = [left := int(sizes.sum())]
    while len(overs) < _MAX_DECISIONS and left > _FEW:
        sizes = sizes[sizes > 0]
        if ((counts := source.fields(bit_lengths(sizes))) > sizes).any():
            raise PayloadError("a count is larger than its group")
        is_usual, rare, widths = _model(counts, sizes)
        runs = source.unary(len(widths)) << widths | source.fields(widths)
        ends, group_ends = np.concatenate(([0], (runs + 1).cumsum())), rare.cumsum()
        before = ends[group_ends - rare]
        if (ends[group_ends] - before > sizes).any():
            raise PayloadError("a run is longer than its group")
        over = ends[1:] + (sizes.cumsum() - sizes - before - 1).repeat(rare)
        if is_usual.any():
            is_over = is_usual.repeat(sizes)
            is_over[over] ^= True
            (over,) = is_over.nonzero()
        overs.append(over)
        sizes, left = counts, len(over)
        lengths.append(left)
    if ((widths := source.unary(left)) > _MAX_WIDTH).any():
        raise PayloadError("a number is too large")
    numbers = ((1 << widths | source.fields(widths)) - 1).astype(np.int32)
    for over, length in zip(overs[::-1], lengths[-2::-1], strict=True):
        numbers, above = np.zeros(length, np.int32), numbers + 1
        numbers[over] = above
    return numbers


def _model(counts: Integers, sizes: Integers) -> tuple[NDArray[np.bool_], Integers, Integers]:
    """Return whether "over" is usual in each group, its rare outcomes, and each run's width."""
    rare = np.minimum(counts, sizes - counts)
    # In whole numbers, so that every processor gets the same width.
    mean_runs = 24 * (sizes - rare // 2) // (25 * np.maximum(rare, 1))
    return 2 * counts > sizes, rare, np.maximum(bit_lengths(mean_runs) - 1, 0).repeat(rare)

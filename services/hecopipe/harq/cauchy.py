"""ISA-L's Cauchy Reed-Solomon code in NumPy, for the systems that pyeclib has no wheel for.

Symbols are over GF(256), and repair symbol r has source s times 1 / ((sources + r) xor s).
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hecopipe.harq.packets import SYMBOL_BYTES

Bytes = NDArray[np.uint8]
_POLYNOMIAL = 0x11D


def encode(block: bytes, sources: int, repairs: int) -> list[bytes]:
    symbols = np.frombuffer(block, np.uint8).reshape(sources, SYMBOL_BYTES)
    return [_combined(_row(sources + r, sources), symbols).tobytes() for r in range(repairs)]


def decode(symbols: Mapping[int, bytes], sources: int) -> bytes:
    """Return the block, from at least as many symbols, by index, as it has sources."""
    (products, inverses), indices = _tables(), sorted(symbols)[:sources]
    lost = [index for index in range(sources) if index not in symbols]
    known = np.frombuffer(b"".join(symbols[index] for index in indices), np.uint8)
    # Elimination on the repair rows, each beside the symbols that it is made of so far.
    factors = np.stack([_row(index, sources) for index in indices[sources - len(lost) :]])
    present = factors[:, indices[: sources - len(lost)]]
    rows = np.hstack((factors[:, lost], present, np.eye(len(lost), dtype=np.uint8)))
    for pivot in range(len(lost)):  # never zero, since every square of a Cauchy matrix inverts
        scaled = products[inverses[rows[pivot, pivot]], rows[pivot]]
        rows ^= products[rows[:, pivot, None], scaled]
        rows[pivot] = scaled
    found = (_combined(row[len(lost) :], known.reshape(sources, -1)).tobytes() for row in rows)
    whole = {**symbols, **dict(zip(lost, found, strict=True))}
    return b"".join(whole[index] for index in range(sources))


def _row(index: int, sources: int) -> Bytes:
    return _tables()[1].take(index ^ np.arange(sources))


def _combined(factors: Bytes, symbols: Bytes) -> Bytes:
    combined: Bytes = np.bitwise_xor.reduce(_tables()[0][factors[:, None], symbols])
    return combined


@cache
def _tables() -> tuple[Bytes, Bytes]:
    """Return the field's products, and its inverses."""
    powers, value = np.zeros(255, np.uint8), 1
    for exponent in range(255):
        powers[exponent], value = value, value << 1 ^ _POLYNOMIAL * (value >> 7)
    logs = np.zeros(256, np.intp)
    logs[powers] = range(255)
    products = powers[(logs[:, None] + logs) % 255]
    products[0] = products[:, 0] = 0
    return products, powers[-logs % 255]

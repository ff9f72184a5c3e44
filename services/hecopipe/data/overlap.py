"""Counting the evaluation rows that are also trained on, so that no loss is misnamed held-out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hecopipe.data.rows import TokenDataset, TokenSequence

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2^64
_BATCH_ROWS = 4096
_WINDOW_TOKENS = 64


def count_repeated(records: Iterable[bytes], trained: Iterable[bytes]) -> int:
    """Return how many of `records` are among the `trained` ones."""
    digests = [hashlib.sha256(each).digest() for each in records]
    found = set(digests).intersection(hashlib.sha256(each).digest() for each in trained)
    return sum(each in found for each in digests)


def count_seen(evaluated: TokenDataset, trained: TokenDataset) -> int:
    """Return how many evaluation rows are trained on too.

    A dialogue counts if a trained row is the same. Running text counts if its middle is anywhere
    in the trained text, since the same text may be cut into rows at other places.
    """
    dialogues, length = [], 0
    windows: list[np.uint64] = []
    for row in map(evaluated.__getitem__, range(len(evaluated))):
        if min(row.targets) < 0:
            dialogues.append(_as_bytes(row))
        else:
            margin = max(len(row.targets) - _WINDOW_TOKENS, 0) // 2
            middle = row.targets[margin : margin + _WINDOW_TOKENS]
            length = length or len(middle)
            # A last row may be a word or two, which any text has. It counts as the row before.
            windows.append(
                _hashes(middle[:length], length)[0] if len(middle) >= length else windows[-1]
            )
    every = range(len(trained))
    seen = count_repeated(dialogues, (_as_bytes(trained[i]) for i in every)) if dialogues else 0
    return seen + (_count_windows(np.array(windows), length, trained) if windows else 0)


def _as_bytes(row: TokenSequence) -> bytes:
    return np.array(row, "<i4").tobytes()


def _count_windows(wanted: NDArray[np.uint64], length: int, trained: TokenDataset) -> int:
    is_seen = np.zeros(len(wanted), bool)
    tokens: list[int] = []
    for start in range(0, len(trained), _BATCH_ROWS):
        tokens = tokens[-length:]
        for index in range(start, min(start + _BATCH_ROWS, len(trained))):
            tokens += trained[index].targets
        if len(found := np.sort(_hashes(tokens, length))):
            is_seen |= found[found.searchsorted(wanted) % len(found)] == wanted
    return int(is_seen.sum())


def _hashes(tokens: Sequence[int], length: int) -> NDArray[np.uint64]:
    """Return a polynomial hash of each run of `length` tokens."""
    values = np.array(tokens, np.int64).view(np.uint64)
    powers, inverses = (
        np.full(len(values), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.concatenate([np.zeros(1, np.uint64), (values * powers).cumsum()])
    differences = sums[length:] - sums[:-length]
    hashes: NDArray[np.uint64] = differences * inverses[: len(differences)]
    return hashes

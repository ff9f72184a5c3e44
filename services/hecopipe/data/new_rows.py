"""Telling which rows an earlier run was not taught, so that the next can teach them more often."""

from __future__ import annotations

import hashlib

import numpy as np

from hecopipe.data.rows import ChosenRows, JoinedRows, TokenDataset

MAX_ROWS = 20_000  # a larger file is not learned by heart, and leaves no digests
_DIGEST_BYTES = 8


def digests(rows: TokenDataset) -> list[bytes]:
    tokens = (np.array(rows[index], "<i4").tobytes() for index in range(len(rows)))
    return [hashlib.sha256(each).digest()[:_DIGEST_BYTES] for each in tokens]


def find_new(rows: TokenDataset, known: bytes) -> list[int]:
    """Return the indices of the rows that are not among the `known` digests, laid end to end."""
    taught = {known[at : at + _DIGEST_BYTES] for at in range(0, len(known), _DIGEST_BYTES)}
    return [index for index, each in enumerate(digests(rows)) if each not in taught]


def with_repeats(rows: TokenDataset, chosen: list[int], times: int) -> TokenDataset:
    """Return the rows with those that are `chosen` in them that many times."""
    return JoinedRows(rows, ChosenRows(rows, np.array(chosen * (times - 1), np.intp)))

"""Rows of tokens, over memory-mapped files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hecopipe.core.errors import InputError
from hecopipe.pipeline.messages import NO_TARGET

TAUGHT = 1 << 31  # the bit that flags a token as a target
_HELD_OUT_SHARE = 0.05
_MAX_HELD_OUT_TOKENS = 8192  # enough to compare runs; more would only slow them


class TokenSequence(NamedTuple):
    """Holds one row: `targets[i]` is the token to predict after `inputs[i]`, or NO_TARGET."""

    inputs: Sequence[int]
    targets: Sequence[int]


class TokenDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> TokenSequence: ...


@dataclass(frozen=True)
class PackedRows:
    """Cuts a token stream into rows of `seq_len` targets each. The last row may be short."""

    tokens: NDArray[np.uint32]
    seq_len: int

    def __len__(self) -> int:
        return max(0, -(-(len(self.tokens) - 1) // self.seq_len))

    def __getitem__(self, index: int) -> TokenSequence:
        window = self.tokens[index * self.seq_len : (index + 1) * self.seq_len + 1].tolist()
        if len(window) < 2:
            raise IndexError(index)
        return TokenSequence(window[:-1], window[1:])

    def marked_tokens(self, index: int) -> tuple[list[int], list[bool]]:
        row = self[index]
        return [row.inputs[0], *row.targets], [False] + [True] * len(row.targets)

    def hold_out(self, name: str) -> tuple[PackedRows, PackedRows]:
        """Split the rows into a training set, and the end of the text for evaluation."""
        if len(self) < 2:
            raise InputError(
                f"{name} has only {len(self.tokens)} tokens, too few to hold any out: "
                "add text, lower --seq-len, or give --eval-data"
            )
        held = min(round(len(self) * _HELD_OUT_SHARE), _MAX_HELD_OUT_TOKENS // self.seq_len)
        # Counted in whole rows, so that a stub of a last row is never all there is.
        cut = max(1, (len(self.tokens) - 1) // self.seq_len - max(1, held)) * self.seq_len
        train, held_out = self.tokens[: cut + 1], self.tokens[cut:]
        return PackedRows(train, self.seq_len), PackedRows(held_out, self.seq_len)


@dataclass(frozen=True)
class MarkedRows:
    """Serves rows of varying length, which lie end to end in `tokens` with targets flagged."""

    tokens: NDArray[np.uint32]
    ends: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> TokenSequence:
        tokens, flags = self.marked_tokens(index)
        targets = [token if flag else NO_TARGET for token, flag in zip(tokens, flags, strict=True)]
        return TokenSequence(tokens[:-1], targets[1:])

    def marked_tokens(self, index: int) -> tuple[list[int], list[bool]]:
        row = self.tokens[self.ends[index - 1] if index else 0 : self.ends[index]]
        return (row & (TAUGHT - 1)).tolist(), (row >= TAUGHT).tolist()


@dataclass(frozen=True)
class JoinedRows:
    first: TokenDataset
    second: TokenDataset

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, index: int) -> TokenSequence:
        count = len(self.first)
        return self.first[index] if index < count else self.second[index - count]


@dataclass(frozen=True)
class ChosenRows:
    rows: TokenDataset
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> TokenSequence:
        return self.rows[int(self.indices[index])]


def hold_out_evenly(
    rows: TokenDataset, mean_tokens: float, name: str, sizes: NDArray[np.intp]
) -> tuple[TokenDataset, TokenDataset]:
    """Return rows to train on and to evaluate on. `sizes` is how many rows each example has.

    Every n-th example is for evaluation, since a spreadsheet is often sorted by topic.
    """
    if (count := len(sizes)) < 2:
        raise InputError(f"{name} has only one example, too few to hold any out: give --eval-data")
    max_held = int(_MAX_HELD_OUT_TOKENS / (mean_tokens * (len(rows) / count)))
    held = max(1, min(round(count * _HELD_OUT_SHARE), max_held))
    is_held = np.zeros(count, bool)
    is_held[np.arange(1, held + 1) * (count // held) - 1] = True
    is_held = is_held.repeat(sizes)
    return ChosenRows(rows, np.flatnonzero(~is_held)), ChosenRows(rows, np.flatnonzero(is_held))


def sample_evenly(rows: TokenDataset, mean_tokens: float) -> TokenDataset:
    """Return evenly spaced rows, as many as could be held out, to measure the training loss."""
    count = max(1, min(len(rows), int(_MAX_HELD_OUT_TOKENS / mean_tokens)))
    return ChosenRows(rows, np.arange(count) * len(rows) // count)

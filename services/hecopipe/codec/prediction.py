"""Predicting a token's activations from those that the flow has carried before.

Both ends of a flow keep the same tables, of what the receiver decoded. A token whose whole context
has been seen, as in a second epoch or a chat template, is predicted by what was sent for it then.
Otherwise the prediction is the running mean for that token, or else for all tokens.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hecopipe.schema.plan import predictor_rows

# A mean counts as at most this many rows, so that it follows the training.
_MEMORY_ROWS = 12.0
# A new token's mean starts from the mean of all tokens, which counts as this many rows.
_PRIOR_ROWS = 0.5
# The means of all tokens. Those that start a row have their own, as theirs are far larger.
_SHARED = 2


class Tokens(NamedTuple):
    """Says which tokens a tensor's rows are for: those of `ids` from position `start` on."""

    ids: NDArray[np.int64]  # (rows, length)
    start: int = 0


class Keys(NamedTuple):
    tokens: list[int]  # twice the token's ID, plus one if it starts a row
    contexts: list[int]  # a hash of the token and all before it

    @classmethod
    def of(cls, given: Tokens) -> Keys:
        ids, start = given
        tokens = 2 * ids + (np.arange(ids.shape[1]) == 0)
        factors = np.random.PCG64(0).random_raw(ids.shape[1])
        contexts = ((ids + 1).astype(np.uint64) * factors).cumsum(axis=1)
        return cls(tokens[:, start:].ravel().tolist(), contexts[:, start:].ravel().tolist())


class _Slots:
    """Gives each key a row of the table, and takes it from the least recently used key."""

    def __init__(self, first: int, count: int) -> None:
        self.of: OrderedDict[int, int] = OrderedDict()
        self._first, self._count = first, count

    def claim(self, key: int) -> int:
        if key in self.of:
            self.of.move_to_end(key)
        elif len(self.of) < self._count:
            self.of[key] = self._first + len(self.of)
        else:
            self.of[key] = self.of.popitem(last=False)[1]
        return self.of[key]


class RowPredictor:
    def __init__(self, columns: int, device: torch.device) -> None:
        half = predictor_rows(columns) // 2
        self.columns, self._table = columns, torch.empty(_SHARED + 2 * half, columns, device=device)
        self._table[:_SHARED] = 0
        self._tokens, self._contexts = _Slots(_SHARED, half), _Slots(_SHARED + half, half)
        self._weights = [0.0] * (_SHARED + half)

    def predict(self, keys: Keys) -> torch.Tensor:
        by_token, by_context = self._tokens.of.get, self._contexts.of.get
        pairs = zip(*keys, strict=True)
        slots = [by_context(context) or by_token(token) or token % 2 for token, context in pairs]
        return self._table[self._indices(slots)]

    def knows_contexts(self, keys: Keys) -> list[bool]:
        return [context in self._contexts.of for context in keys.contexts]

    def learn(self, keys: Keys, rows: torch.Tensor) -> None:
        shared = [token % 2 for token in keys.tokens]
        self._average(shared, rows)
        slots, fresh = [], {}
        for token in keys.tokens:
            is_new = token not in self._tokens.of
            slots.append(slot := self._tokens.claim(token))
            if is_new:
                fresh[slot], self._weights[slot] = token % 2, _PRIOR_ROWS
        self._copy(fresh, self._table)
        self._average(slots, rows)
        self._copy({self._contexts.claim(key): row for row, key in enumerate(keys.contexts)}, rows)

    def _average(self, slots: list[int], rows: torch.Tensor) -> None:
        weights, indices = self._weights, self._indices(slots)
        for slot, count in Counter(slots).items():
            weights[slot] = min(weights[slot], _MEMORY_ROWS) + count
        divisors = rows.new_tensor([weights[slot] for slot in slots]).unsqueeze(1)
        self._table.index_add_(0, indices, (rows - self._table[indices]).div_(divisors))

    def _copy(self, rows_by_slot: dict[int, int], source: torch.Tensor) -> None:
        """A dictionary has each slot once, so that no device's order of writing matters."""
        rows = source[self._indices(list(rows_by_slot.values()))]
        self._table.index_copy_(0, self._indices(list(rows_by_slot)), rows)

    def _indices(self, slots: list[int]) -> torch.Tensor:
        return torch.from_numpy(np.array(slots, np.int64)).to(self._table.device)

"""The coefficients of classic cyclic gradient coding (Tandon and others, 2017).

Each rank's row of coefficients is orthogonal to s random vectors, and so is a row of ones. Any
n - s rows span that subspace, so some sum of them is the row of ones: the sum of all gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

_DRAWS = 200
_MAX_TRIED_SETS = 500


class CyclicCode:
    def __init__(self, n: int, s: int, random: np.random.Generator) -> None:
        checks = random.standard_normal((s, n))
        checks -= checks.mean(axis=1, keepdims=True)
        self.matrix = np.eye(n)
        for rank in range(n):
            others = (rank + 1 + np.arange(s)) % n
            self.matrix[rank, others] = np.linalg.solve(checks[:, others], -checks[:, rank])
        self.matrix /= np.linalg.norm(self.matrix, axis=1, keepdims=True)
        left, singular, right = np.linalg.svd(self.matrix)
        k = n - s
        self._full_weights = left[:, :k] @ (right[:k].sum(axis=1) / singular[:k])
        self._null_space = left[:, k:]

    @classmethod
    def best_of_many(cls, n: int, s: int) -> CyclicCode:
        """Return the random code that amplifies rounding least; draws differ by powers of ten."""
        random = np.random.default_rng(0)
        if math.comb(n, s) <= _MAX_TRIED_SETS:
            missing = np.array(list(combinations(range(n), s)), np.intp)
        else:
            missing = random.random((_MAX_TRIED_SETS, n)).argsort(axis=1)[:, :s]
        draws = (cls(n, s, random) for _ in range(_DRAWS))
        return min(draws, key=lambda code: float(np.abs(code._weights(missing)).sum(axis=1).max()))

    def weights_for_sum(self, ranks: Sequence[int]) -> Matrix:
        """Return a weight for each rank that sums all gradients from the n - s given ranks."""
        missing = [rank for rank in range(len(self.matrix)) if rank not in ranks]
        weights: Matrix = self._weights(np.array([missing], np.intp))[0]
        return weights

    def _weights(self, missing: NDArray[np.intp]) -> Matrix:
        """Return weights for each set of missing ranks: the full ones, with theirs cancelled."""
        amounts = np.linalg.solve(self._null_space[missing], self._full_weights[missing, None])
        weights: Matrix = self._full_weights - (self._null_space @ amounts)[..., 0]
        return weights

"""Gradient coding schemes: what each rank holds and sends, and its weight in the mean."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from hecopipe.gradcode.cyclic import CyclicCode
from hecopipe.gradcode.messages import Term
from hecopipe.schema.spec import SchemeName

Weights = dict[int, float]


class Scheme:
    """Rank i holds the c = s + 1 partitions from i on, and sends the sum of their gradients."""

    # For how many steps a worker may send a gradient again, and how late a result may be.
    reuse_steps = late_steps = 0

    def __init__(self, n: int, s: int, c: int | None = None) -> None:
        self.n, self.s, self.c = n, s, c or s + 1

    def holds(self, rank: int) -> list[int]:
        return [(rank + offset) % self.n for offset in range(self.c)]

    def terms(self, rank: int, step: int) -> tuple[Term, ...]:
        return tuple(map(Term, self.holds(rank)))

    def weigh(self, answered: Sequence[int]) -> Weights | None:
        """Return weights by rank, given ranks in order of arrival; None if more must answer."""
        return self._weigh_quorum(answered[: self.n - self.s]) if self.is_quorum(answered) else None

    def is_quorum(self, answered: Collection[int]) -> bool:
        return len(answered) >= self.n - self.s

    def awaited(self, answered: Sequence[int]) -> list[int]:
        """Return the ranks whose result would help."""
        return [rank for rank in range(self.n) if rank not in answered]

    def _weigh_quorum(self, ranks: Sequence[int]) -> Weights:
        return dict.fromkeys(ranks, 1 / (len(ranks) * self.c))


class GcFr(Scheme):
    """Exact gradient coding by fractional repetition: groups of c ranks hold the same data."""

    def holds(self, rank: int) -> list[int]:
        first = rank - rank % self.c
        return list(range(first, first + self.c))

    def weigh(self, answered: Sequence[int]) -> Weights | None:
        first_of_group = {rank // self.c: rank for rank in reversed(answered)}
        if len(first_of_group) < self.n // self.c:
            return None
        return dict.fromkeys(first_of_group.values(), 1 / self.n)

    def awaited(self, answered: Sequence[int]) -> list[int]:
        heard = {rank // self.c for rank in answered}
        return [rank for rank in range(self.n) if rank // self.c not in heard]


class GcCr(Scheme):
    """Exact gradient coding by cyclic repetition, from any n - s ranks."""

    def __init__(self, n: int, s: int) -> None:
        super().__init__(n, s)
        self.code = CyclicCode.best_of_many(n, s)

    def terms(self, rank: int, step: int) -> tuple[Term, ...]:
        return tuple(Term(p, float(self.code.matrix[rank, p])) for p in self.holds(rank))

    def _weigh_quorum(self, ranks: Sequence[int]) -> Weights:
        weights = self.code.weights_for_sum(ranks)
        return {rank: float(weights[rank]) / self.n for rank in ranks}


class IsGc(Scheme):
    """Ignores stragglers, and averages a largest set of results that share no partition."""

    def _weigh_quorum(self, ranks: Sequence[int]) -> Weights:
        # On a line the greedy choice is the largest; on a circle, one of its starts gives it.
        return super()._weigh_quorum(
            max((self._disjoint(first, ranks) for first in ranks), key=len)
        )

    def _disjoint(self, first: int, ranks: Sequence[int]) -> list[int]:
        chosen = [0]
        for distance in sorted((rank - first) % self.n for rank in ranks):
            if chosen[-1] + self.c <= distance <= self.n - self.c:
                chosen.append(distance)
        return [(first + distance) % self.n for distance in chosen]


class PgcCr(Scheme):
    """Pipelined gradient coding: a rank renews one gradient per step and reuses the others."""

    def __init__(self, n: int, s: int) -> None:
        super().__init__(n, s)
        self.reuse_steps = 2 * self.c


class PgcFr(PgcCr, GcFr):
    """Pipelined gradient coding over the groups of fractional repetition."""


class PgcFresh(Scheme):
    """Each rank sends one fresh gradient per step, which `decoder.TableDecoder` keeps."""

    def __init__(self, n: int, s: int) -> None:
        super().__init__(n, s)
        self.late_steps = 2 * self.c

    def terms(self, rank: int, step: int) -> tuple[Term, ...]:
        return (Term(self.holds(rank)[step % self.c]),)


def make_scheme(name: SchemeName, n: int, s: int, copies: int | None = None) -> Scheme:
    if name == "is-gc":
        return IsGc(n, s, copies or min(2, n))
    return _SCHEMES[name](n, s)


_SCHEMES: dict[str, Callable[[int, int], Scheme]] = {
    "dgd": lambda n, s: Scheme(n, s=0),  # waits for every rank
    "is-sgd": lambda n, s: Scheme(n, s, c=1),  # ignores stragglers, and their data
    "gc-fr": GcFr,
    "gc-cr": GcCr,
    "pgc-fr": PgcFr,
    "pgc-cr": PgcCr,
    "pgc-fresh": PgcFresh,
}

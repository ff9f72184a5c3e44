"""Keeping count of a job's local steps, so that each is merged once and recorded once.

With n workers, a step's batch is cut into n *shares*, each the rows of one local step. Any worker
may take any share. The job has made a step whenever n more shares have been reported.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Score(NamedTuple):
    loss_sum: float
    targets: int
    grad_norm: float


@dataclass
class _Share:
    is_merged: bool = False
    is_recorded: bool = False
    score: Score | None = None


class ShareLedger:
    def __init__(self, workers: int, saved: Sequence[Sequence[float]] = ()) -> None:
        """Start from the rows that `saved` has returned, if any. Unmerged shares are free again."""
        self._workers, self._next = workers, int(saved[0][0]) if saved else 0
        self._open: dict[int, _Share] = {}  # those below `_next` that lack a merge or a record
        self._free: list[int] = []  # a heap of those that a lost worker had
        self._reported: deque[int] = deque()  # and not yet recorded
        for number, is_merged, is_recorded, loss_sum, targets, grad_norm in saved[1:]:
            self._open[int(number)] = _Share(bool(is_merged), bool(is_recorded))
            if is_merged:
                self.on_report(int(number), Score(loss_sum, int(targets), grad_norm))
            else:
                self.give_back([int(number)])

    def saved(self) -> list[tuple[float, ...]]:
        """Return the state as rows of numbers, of which the first has only the next new share."""
        rows = (
            (number, each.is_merged, each.is_recorded, *(each.score or (0, 0, 0)))
            for number, each in self._open.items()
        )
        return [(self._next, 0, 0, 0, 0, 0), *rows]

    def place_of(self, share: int) -> tuple[int, int]:
        """Return the partition and the step whose rows a share has."""
        return share % self._workers, share // self._workers + 1

    def count_free(self, last_step: int) -> int:
        return len(self._free) + max(0, last_step * self._workers - self._next)

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._open[self._next] = _Share()
        self._next += 1
        return self._next - 1

    def give_back(self, shares: Iterable[int]) -> None:
        for share in shares:
            heapq.heappush(self._free, share)

    def on_report(self, share: int, score: Score) -> None:
        """A share that is done again keeps its first score."""
        if not ((known := self._open[share]).is_recorded or known.score):
            known.score = score
            self._reported.append(share)

    def on_merged(self, shares: Iterable[int]) -> None:
        for share in shares:
            self._open[share].is_merged = True
            self._close(share)

    def is_merged_up_to(self, last_step: int) -> bool:
        return not self.count_free(last_step) and all(s.is_merged for s in self._open.values())

    @property
    def has_step(self) -> bool:
        return len(self._reported) >= self._workers

    def take_step(self) -> list[Score]:
        scores = []
        for share in (self._reported.popleft() for _ in range(self._workers)):
            known = self._open[share]
            assert known.score is not None
            scores.append(known.score)
            known.is_recorded = True
            self._close(share)
        return scores

    def _close(self, share: int) -> None:
        if self._open[share].is_merged and self._open[share].is_recorded:
            del self._open[share]

"""The scheduler's weights under local steps: the mean of the workers' changes is added to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from hecopipe.core.errors import HecopipeError
from hecopipe.gradcode.messages import StageParts
from hecopipe.training.coded.flat import shrinkage
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.parameter_server import ParameterServer, WeightVersion, add_stages

_LEDGER = "(local steps)"


class Change(NamedTuple):
    stages: StageParts
    rates: float  # the sum of its steps' learning rates
    missed_since: WeightVersion | None  # the weights that it began from, if it has missed a merge


class AveragingServer(ParameterServer):
    ledger: Sequence[Sequence[float]] = ()  # rows of numbers that are saved with the weights
    _last_merge: tuple[torch.Tensor, float] | None = None  # its sum, and the `rates` for that

    def snapshot(self, checkpoint: str) -> Snapshot:
        rows = torch.tensor(self.ledger, dtype=torch.float64)
        return self._snapshot_with(checkpoint, {_LEDGER: rows})

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        state = dict(tensors)
        # The checkpoint that a job starts from has only weights.
        if _LEDGER not in state and any("/" in key for key in state):
            raise HecopipeError("the checkpoint is not of local steps: leave out --local-steps")
        self.ledger = state[_LEDGER].tolist() if _LEDGER in state else ()
        super().restore(state.items())

    def merge(self, changes: Sequence[Change], workers: int, bits: float) -> None:
        """Add the changes, each divided by the job's number of workers, however many have come.

        So every local step counts the same, on a fast device or a slow one, early or late.
        """
        total = self._gradient.zero_()
        for change in changes:
            vector = self._decode(change)
            if change.missed_since:
                moved = change.missed_since.moved_to(self._weights)
                _limit_overshoot(
                    vector, moved, workers, self._still_wanted(vector, change.rates, moved)
                )
            total.add_(vector, alpha=1 / workers)
        if not total.isfinite().all():
            raise HecopipeError(
                "training diverged (a worker's change is not finite): try a lower --lr"
            )
        if self._snapshot:
            self._snapshot.is_free.wait()
        self._weights.add_(total)
        self._last_merge = total.clone(), sum(each.rates for each in changes) / workers
        if not self._is_lossless and total.any():
            self._choose_lattice(total, bits)
        self.version = WeightVersion(self._weights, self.statistics, self._lattice_step)

    def _still_wanted(self, change: torch.Tensor, rates: float, moved: torch.Tensor) -> float:
        """Return how fast the others still go the way they have `moved`, over how fast this did."""
        if not self._last_merge:
            return 0.0
        last, last_rates = self._last_merge
        way = moved - last  # or the last merge's own noise would count as speed
        own = float(change @ way) * last_rates
        return min(max(float(last @ way) * rates / own, 0.0), 1.0) if own > 0 else 0.0

    def _decode(self, change: Change) -> torch.Tensor:
        vector = torch.zeros_like(self._weights)
        add_stages(vector, change.stages, [shrinkage(part.noise) for _, part in change.stages])
        holders = Counter(span for spans, _ in change.stages for span in spans)
        for (start, end), count in holders.items():
            if count > 1:  # both copies of a tied weight have taken the same steps
                vector[start:end] /= count
        return vector


def _limit_overshoot(
    change: torch.Tensor, moved: torch.Tensor, workers: int, wanted: float = 0.0
) -> None:
    """Shorten a late change along the way that the weights have `moved` without it.

    Once it is merged they are no further that way than its worker got, or than they are now. But
    the share that is still `wanted` is always kept.
    """
    if (distance := float(moved.norm())) and (own := float(change @ moved) / distance) > 0:
        allowed = min(max(workers * (own - distance), wanted * own), own)
        change.add_(moved, alpha=(allowed - own) / distance)

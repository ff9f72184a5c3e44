"""When a checkpoint is due, when a copy of one is, and what a failure would cost. Pure.

Time is counted in work: steps, times what a step has lately taken.
"""

from __future__ import annotations

from collections import deque
from statistics import fmean

from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import WorkAtRisk

# Copies take at most this share of the link's time. Under the second, they are not worth sparing.
_LINK_SHARE, _NEGLIGIBLE_SHARE = 0.1, 0.01
# A copy is sent at this share of the link's rate, so that steps go on beside it.
PACE = 1 / 3
_MARGIN = 1.2
_RECENT_STEPS = 30


class CheckpointCadence:
    def __init__(self, spec: TrainSpec, known: WorkAtRisk) -> None:
        self._restart_goal_s, self._loss_goal_s = spec.checkpoint_seconds, spec.replica_seconds
        self.checkpoint_step, self.backup_step = known.checkpoint_step, known.replica_step
        self._is_coded = bool(spec.workers)
        self._recent_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.write_s = 0.0  # what the last checkpoint took
        self.air_s = 0.0  # what a copy takes at the links' full rate
        self.copy_s = 0.0  # what the last copy took

    @property
    def step_s(self) -> float:
        return fmean(self._recent_s) if self._recent_s else 0.0

    def on_step(self, took_s: float) -> None:
        self._recent_s.append(took_s)

    def is_save_due(self, step: int, pending_step: int = 0) -> bool:
        """Whether one after the next step would be too late. It counts a step after it is taken."""
        steps = step + 2 - max(self.checkpoint_step, pending_step)
        at_risk_s = _MARGIN * (steps * self.step_s + self.write_s)
        return 0 < self._restart_goal_s <= at_risk_s

    def is_copy_due(self) -> bool:
        """Of the newest checkpoint."""
        gap_s = (self.checkpoint_step - self.backup_step) * self.step_s
        if not self._loss_goal_s or gap_s * _LINK_SHARE < self.air_s:
            return False
        return gap_s * _NEGLIGIBLE_SHARE > self.air_s or self._at_risk_s(gap_s) >= self._loss_goal_s

    def shortfall_s(self) -> float | None:
        """What a lost node may cost, if the links cannot keep that within the goal."""
        least_s = self._at_risk_s(self.air_s / _LINK_SHARE)
        is_wanted = self._restart_goal_s and self._loss_goal_s > self._restart_goal_s
        return least_s if is_wanted and least_s > self._loss_goal_s else None

    def work_at_risk(self, step: int) -> WorkAtRisk:
        # A coded job's state is on the scheduler, so a worker takes nothing with it.
        backup_step = step if self._is_coded else self.backup_step
        steps = self.checkpoint_step, backup_step
        return WorkAtRisk(*steps, *(max(0, step - each) * self.step_s for each in steps))

    def _at_risk_s(self, gap_s: float) -> float:
        """If copying waited for the next checkpoint."""
        return gap_s + self._restart_goal_s + _MARGIN * max(self.air_s / PACE, self.copy_s)

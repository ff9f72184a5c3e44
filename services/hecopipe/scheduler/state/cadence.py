"""When a checkpoint or a backup is due, and how much work a failure would cost, without I/O.

Time is counted in work: a number of steps, times the recent seconds per step.
"""

from __future__ import annotations

from collections import deque
from statistics import fmean

from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import WorkAtRisk

# Backups may use 10% of the link's time. If they need under 1%, every checkpoint is backed up.
_LINK_SHARE, _NEGLIGIBLE_SHARE = 0.1, 0.01
# A copy is sent at this share of the link's rate, so that steps go on beside it.
BACKUP_RATE_SHARE = 1 / 3
_MARGIN = 1.2
_RECENT_STEPS = 30
# The first mirroring is taken to last this share of the goal, since its estimate is a guess.
_FIRST_COPY_SHARE = 1 / 3


class CheckpointCadence:
    def __init__(self, spec: TrainSpec, known: WorkAtRisk) -> None:
        self._restart_goal_s, self._loss_goal_s = spec.checkpoint_seconds, spec.replica_seconds
        self.checkpoint_step, self.backup_step = known.checkpoint_step, known.replica_step
        self.mirror_step = known.mirror_step  # of the newest that outlives the scheduler's disk
        self._is_coded = bool(spec.workers)
        self._recent_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self.write_s = 0.0  # how long the last checkpoint took to write
        self.transfer_s = 0.0  # how long a backup takes at the links' full rate
        self.copy_s = 0.0  # how long the last backup took
        self.mirror_s = 0.0  # and how long it then took to mirror

    @property
    def step_s(self) -> float:
        return fmean(self._recent_s) if self._recent_s else 0.0

    def on_step(self, took_s: float) -> None:
        self._recent_s.append(took_s)

    def expect_mirroring(self, transfer_s: float) -> None:
        """Use this estimate for a coded job until one of its checkpoints has been mirrored."""
        if self._is_coded and not self.mirror_s:
            self.transfer_s, self.copy_s = transfer_s, self._loss_goal_s * _FIRST_COPY_SHARE

    def on_mirrored(self, took_s: float, busy_s: float) -> None:
        """Record a checkpoint's mirroring, which used the link for `busy_s` of its time."""
        self.mirror_s = took_s
        if self._is_coded:
            self.transfer_s, self.copy_s = busy_s, 0.0

    def is_save_due(self, step: int, pending_step: int = 0) -> bool:
        """Return whether the next step would be too late to save, as a commit lags by a step."""
        steps = step + 2 - max(self.checkpoint_step, pending_step)
        at_risk_s = _MARGIN * (steps * self.step_s + self.write_s)
        return 0 < self._restart_goal_s <= at_risk_s

    def is_copy_due(self) -> bool:
        """Return whether to back up the newest checkpoint now, or for a coded job to mirror it."""
        safe_step = self.mirror_step if self._is_coded else self.backup_step
        gap_s = (self.checkpoint_step - safe_step) * self.step_s
        if not self._loss_goal_s or gap_s * _LINK_SHARE < self.transfer_s:
            return False
        return (
            gap_s * _NEGLIGIBLE_SHARE > self.transfer_s
            or self._at_risk_s(gap_s) >= self._loss_goal_s
        )

    def shortfall_s(self) -> float | None:
        """Return the seconds that a lost node may cost, if slow links put that over the goal."""
        min_s = self._at_risk_s(self.transfer_s / _LINK_SHARE)
        is_wanted = self._restart_goal_s and self._loss_goal_s > self._restart_goal_s
        return min_s if is_wanted and min_s > self._loss_goal_s else None

    def work_at_risk(self, step: int) -> WorkAtRisk:
        # A coded job's state is on the scheduler, so a worker takes nothing with it.
        backup_step = step if self._is_coded else self.backup_step
        steps = self.checkpoint_step, backup_step
        restart_s, loss_s = (max(0, step - each) * self.step_s for each in steps)
        return WorkAtRisk(*steps, restart_s, loss_s, self.mirror_step)

    def _at_risk_s(self, gap_s: float) -> float:
        """Return the seconds of work at risk if the backup waited for the next checkpoint."""
        copy_s = max(self.transfer_s / BACKUP_RATE_SHARE, self.copy_s)
        copy_s = max(copy_s, self.mirror_s) if self._is_coded else copy_s + self.mirror_s
        return gap_s + self._restart_goal_s + _MARGIN * copy_s

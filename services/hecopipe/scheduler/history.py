"""A run's evaluations, and the part of summary.json that all runs share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hecopipe.errors import HecopipeError
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.workload import Workload
from hecopipe.spec import TrainSpec
from hecopipe.status import JobState, loss_name


@dataclass(frozen=True)
class Trained:
    summary: dict[str, Any]
    export: Callable[[Path], None]  # writes the model into that folder; for the compute thread


class History:
    def __init__(self, job: Job, workload: Workload) -> None:
        self._job, self._totals, self._steps = job, job.totals, workload.steps
        self._every = job.request.spec.eval_every or self._steps
        self._rows = len(workload.held_out), workload.seen_rows
        self._loss = loss_name(*self._rows)

    def begin(self) -> None:
        """On weights from a checkpoint. The last evaluation must be of those that are exported."""
        if self._job.status.step < self._steps:
            evaluations = self._totals.evaluations
            self._totals.evaluations = [each for each in evaluations if each["step"] < self._steps]

    @property
    def is_evaluation_due(self) -> bool:
        step = self._job.status.step
        is_known = any(each["step"] == step for each in self._totals.evaluations)
        return not is_known and (step == self._steps or not step % self._every)

    @property
    def next_evaluation(self) -> int:
        """The step after which it is due."""
        return min(self._steps, (self._job.status.step // self._every + 1) * self._every)

    def begin_evaluation(self) -> None:
        self._job.enter(JobState.EVALUATING, f"measuring {self._loss} {self._when}")

    def add_evaluation(self, loss_sum: float, targets: int, correct: int | None = None) -> None:
        if not math.isfinite(loss_sum):
            raise HecopipeError(
                f"training diverged: the {self._loss} {self._when} is {loss_sum}. Try a lower --lr"
            )
        totals, step = self._totals, self._job.status.step
        result = {"step": step, "seconds": totals.seconds, "loss": loss_sum / targets}
        text = f"{self._loss} {self._when}: {result['loss']:.4f}"
        if correct is not None:
            result["accuracy"] = correct / targets
            text += f", with {correct / targets:.1%} right"
        self._job.note(text)
        totals.evaluations = sorted([*totals.evaluations, result], key=lambda each: each["step"])
        totals.eval_tokens = targets

    def summary(self, spec: TrainSpec) -> dict[str, Any]:
        totals = self._totals
        return {
            # It is missing if the scheduler was restored from a copy of before the first step.
            "eval_loss_before": next(
                (e["loss"] for e in totals.evaluations if not e["step"]), None
            ),
            "eval_loss": totals.evaluations[-1]["loss"],
            "eval_tokens": totals.eval_tokens,
            "eval_rows": self._rows[0],
            "eval_rows_seen": self._rows[1],
            "evaluations": totals.evaluations,
            "recoveries": totals.recoveries,
            "steps_redone": totals.steps_run - totals.steps,
            "model": self._job.request.model.name,
            "spec": spec.model_dump(),
        }

    @property
    def _when(self) -> str:
        step = self._job.status.step
        return {0: "before training", self._steps: "after training"}.get(step, f"at step {step}")

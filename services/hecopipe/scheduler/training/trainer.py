"""The training loop: steps, learning rates, evaluations and checkpoints, for any layout."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hecopipe.core.errors import HecopipeError
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import MetricsRecorder
from hecopipe.scheduler.training.strategy import Step, SyncStrategy
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import JobState, loss_name

_POLL_S = 0.25


class Trained(NamedTuple):
    summary: dict[str, Any]
    export: Callable[[Path], None]  # writes the model into that folder, on the compute thread


class Trainer:
    """Trains on one sync strategy from the job's current step. A new plan needs a new trainer."""

    def __init__(
        self, job: Job, workload: Workload, recorder: MetricsRecorder, sync: SyncStrategy
    ) -> None:
        self._job, self._workload, self.recorder, self._sync = job, workload, recorder, sync
        self._steps, totals = workload.steps, job.totals
        self._eval_every = workload.eval_every
        recorder.begin(sync.wire_bytes)
        if job.status.step < self._steps:  # the last evaluation must be of the exported weights
            totals.evaluations = [each for each in totals.evaluations if each["step"] < self._steps]

    async def run(self, save_at: int = 0) -> bool:
        """Train from the job's current step, and also save a checkpoint at step `save_at`.

        Return True at the end, and False if the strategy paused. No step is then in flight.
        """
        job, sync = self._job, self._sync
        while True:
            if self._is_evaluation_due() and not await self._evaluate():
                return False
            if (done := job.status.step) == self._steps:
                return True
            until = min(self._steps, (done // self._eval_every + 1) * self._eval_every)
            until = min(until, save_at) if done < save_at else until
            await self._train(until)
            if job.status.step < until:
                return False
            if until == save_at:
                await sync.checkpoints.save_now(sync.snapshot)

    async def save(self) -> None:
        """Save a checkpoint after `run` has paused."""
        self._job.enter(JobState.TRAINING, f"saving a checkpoint of step {self._job.status.step}")
        await self._sync.checkpoints.save_now(self._sync.snapshot)

    def summary(self, spec: TrainSpec, *, exports_best: bool) -> dict[str, Any]:
        """Return the fields of summary.json that every layout has."""
        totals, workload = self._job.totals, self._workload
        # It is missing if the scheduler was restored from a copy made before the first step.
        loss_before = next((each["loss"] for each in totals.evaluations if not each["step"]), None)
        earlier = workload.start.earlier
        step = totals.exported_step = totals.best_step if exports_best else totals.steps
        return self.recorder.summary() | {
            "eval_loss_before": loss_before,
            "eval_loss": next(each["loss"] for each in totals.evaluations if each["step"] == step),
            "best_step": step,
            "eval_tokens": totals.eval_tokens,
            "eval_rows": len(workload.held_out),
            "eval_rows_seen": workload.seen_rows,
            "evaluations": totals.evaluations,
            "replicas": spec.workers or 1,
            "recoveries": totals.recoveries,
            "steps_redone": totals.steps_run + totals.earlier_steps - totals.steps,
            "model": (earlier.model if earlier else "") or self._job.request.model.name,
            "spec": spec.model_dump(),
        }

    async def _train(self, until: int) -> None:
        job, spec, sync = self._job, self._workload.spec, self._sync

        def steps() -> Iterator[Step]:
            for number in range(job.status.step + 1, until + 1):
                schedule = self._steps, spec.peak_lr, spec.warmup_steps, self._workload.start.step
                lr = learning_rate(number, *schedule)
                is_last = number == self._steps
                checkpoint = "" if is_last else sync.checkpoints.begin_if_due(number)
                yield Step(number, lr, checkpoint, until)

        job.enter(JobState.TRAINING, "training")
        previous_at = time.monotonic()
        async for result in sync.train(steps()):
            while not (job.has_majority() or job.should_stop.is_set()):
                await asyncio.sleep(_POLL_S)
            job.cadence.on_step((now := time.monotonic()) - previous_at)
            job.record(self.recorder.add(result, sync.wire_bytes))
            sync.checkpoints.on_step()
            previous_at = now

    async def _keep_if_best(self, loss: float) -> None:
        """Save a checkpoint to export if the loss rises from here. Step 0 is never exported."""
        job, step = self._job, self._job.status.step
        kept = (
            each["loss"]
            for each in job.totals.evaluations
            if each["step"] == job.totals.best_step > 0
        )
        if self._workload.keeps_best and 0 < step < self._steps and loss < next(kept, math.inf):
            await self._sync.checkpoints.save_now(self._sync.snapshot, ends_plan=False)
            job.totals.best_step = job.catalog.kept_step = step

    def _is_evaluation_due(self) -> bool:
        step = self._job.status.step
        is_known = any(each["step"] == step for each in self._job.totals.evaluations)
        return not is_known and (step == self._steps or not step % self._eval_every)

    async def _evaluate(self) -> bool:
        job, totals, step = self._job, self._job.totals, self._job.status.step
        when = {0: "before training", self._steps: "after training"}.get(step, f"at step {step}")
        totals.loss_name = loss_name(len(self._workload.held_out), self._workload.seen_rows)
        what = f"{totals.loss_name} {when}"
        job.enter(JobState.EVALUATING, f"measuring {what}")
        if (evaluation := await self._sync.evaluate()) is None:
            return False
        if not math.isfinite(loss := evaluation.loss_sum / evaluation.targets):
            raise HecopipeError(f"training diverged: the {what} is {loss}. Try a lower --lr")
        result = {"step": step, "seconds": totals.earlier_s + totals.seconds, "loss": loss}
        text = f"{what}: {loss:.4f}"
        if evaluation.correct is not None:
            result["accuracy"] = evaluation.correct / evaluation.targets
            text += f", accuracy {result['accuracy']:.1%}"
        await self._keep_if_best(loss)
        job.note(text)
        totals.evaluations = sorted([*totals.evaluations, result], key=lambda each: each["step"])
        totals.eval_tokens = evaluation.targets
        self.recorder.resume(self._sync.wire_bytes, evaluation.links)
        return True

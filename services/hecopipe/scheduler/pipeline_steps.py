"""Training and evaluating on a plan that is loaded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from hecopipe.data.batches import evaluation_batches, training_batch
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import ROUNDS_AHEAD
from hecopipe.scheduler.epoch import Epoch
from hecopipe.scheduler.history import History
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.meter import Meter
from hecopipe.scheduler.planner.revision import Drift
from hecopipe.scheduler.rounds import Batch
from hecopipe.status import JobState

if TYPE_CHECKING:
    from hecopipe.scheduler.text_workload import TextWorkload

_SLOW_STEP_S = 5.0


class PipelineSteps:
    def __init__(self, job: Job, workload: TextWorkload, meter: Meter, history: History) -> None:
        self._job, self._workload, self._meter, self._history = job, workload, meter, history
        self.drift, self._save_at = Drift(), 0

    def begin(self, epoch: Epoch, *, saves_progress: bool) -> None:
        """With `saves_progress`, a checkpoint is saved at the furthest step that the job has done,
        so that a failure which comes back after it costs no more work."""
        self.drift, self._save_at = Drift(), self._job.totals.steps * saves_progress
        self._meter.begin(epoch.exchange.wire_bytes)
        self._history.begin()

    async def run(
        self, epoch: Epoch, should_pause: Callable[[], bool], must_pause: Callable[[], bool]
    ) -> bool:
        """Whether it reached the end. Either way the pipeline is then empty. Only `must_pause`
        breaks off an evaluation."""
        job, history = self._job, self._history
        while True:
            if history.is_evaluation_due and not await self._evaluate(epoch, must_pause):
                return False
            if job.status.step == self._workload.steps:
                return True
            until = history.next_evaluation
            if job.status.step < self._save_at:
                until = min(until, self._save_at)
            await self._train(epoch, until, should_pause)
            if job.status.step < until:
                return False
            if until == self._save_at:
                await epoch.save()

    async def _evaluate(self, epoch: Epoch, must_pause: Callable[[], bool]) -> bool:
        self._history.begin_evaluation()
        rows = self._workload.held_out_rows
        batches = map(Batch, evaluation_batches(rows, self._workload.spec.batch_size))
        loss_sum, tokens = 0.0, 0
        async for outcome in epoch.feeder.run(takewhile(lambda _: not must_pause(), batches)):
            loss_sum += outcome.loss_sum
            tokens += outcome.round.target_tokens
        if must_pause():
            return False
        self._history.add_evaluation(loss_sum, tokens)
        self._meter.resume(epoch.exchange.wire_bytes, outcome.links)
        return True

    async def _train(self, epoch: Epoch, last_step: int, should_pause: Callable[[], bool]) -> None:
        job = self._job
        job.enter(JobState.TRAINING, "training")
        previous_at = time.monotonic()  # a pause to plan is not drift
        batches = self._batches(epoch, last_step, should_pause)
        async for outcome in epoch.feeder.run(batches, self._steps_ahead):
            now, taken = time.monotonic(), outcome.as_step()
            job.cadence.on_step(now - previous_at)
            job.record(self._meter.add(taken, epoch.exchange.wire_bytes, epoch.adviser.reason))
            epoch.keeper.on_step()
            epoch.adviser.on_step(taken, len(outcome.round.microbatches))
            self.drift.add(taken.tokens, now - previous_at, taken.compute_s)
            previous_at = now

    def _steps_ahead(self) -> int:
        """Saving and stopping have to wait for them, and one slow step covers any hiccup."""
        return ROUNDS_AHEAD if 0 < self._job.cadence.step_s < _SLOW_STEP_S else 2

    def _batches(
        self, epoch: Epoch, last_step: int, should_pause: Callable[[], bool]
    ) -> Iterator[Batch]:
        spec, workload = self._workload.spec, self._workload
        for step in range(self._job.status.step + 1, last_step + 1):
            if should_pause():
                return
            rows = training_batch(workload.train_rows, spec.batch_size, spec.seed, step)
            lr = learning_rate(step, workload.steps, spec.peak_lr, spec.warmup_steps)
            yield Batch(
                rows, step, lr, epoch.keeper.name_if_due(step) if step < workload.steps else ""
            )

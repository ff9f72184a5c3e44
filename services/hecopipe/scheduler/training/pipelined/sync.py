"""The sync strategy of a single replica: its stages update their own weights."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from hecopipe.data.batches import evaluation_batches, training_batch
from hecopipe.pipeline.messages import STEPS_AHEAD, CheckpointSaved, QueueReport, StepReport
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.checkpointing.backup import CheckpointBackup
from hecopipe.scheduler.checkpointing.manager import CheckpointManager
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.planner.revision import Drift
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.scheduler.training.pipelined.rate_controller import RateController
from hecopipe.scheduler.training.pipelined.step_feeder import Batch, StepFeeder
from hecopipe.scheduler.training.strategy import Evaluation, Step
from hecopipe.schema.plan import Plan

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload

_SLOW_STEP_S = 5.0


class PipelineSync:
    """Runs steps on a pipeline. `should_pause` ends training early, and `must_pause` evaluation."""

    def __init__(
        self,
        job: Job,
        workload: TextWorkload,
        group: ReplicaGroup[StageClient],
        plan: Plan,
        *,
        should_pause: Callable[[Drift], bool],
        must_pause: Callable[[], bool],
    ) -> None:
        self._job, self._workload, self._group, self._plan = job, workload, group, plan
        self._should_pause, self._must_pause = should_pause, must_pause
        self._feeder = StepFeeder(plan, workload.spec, lambda *each: group.exchange.send(*each))
        values = workload.spec.batch_size * workload.seq_len * workload.model.weights.width
        self.rates = RateController(plan, workload.spec, values, job.totals, workload.steps)
        self.backup, self.drift = CheckpointBackup(job, group), Drift()
        self.checkpoints = CheckpointManager(job, plan.nodes, group.failure, self.backup.offer)
        group.cleanup.callback(self.checkpoints.close)
        group.cleanup.callback(self.backup.close)

    @property
    def wire_bytes(self) -> int:
        return self._group.exchange.wire_bytes

    async def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]:
        previous_at = time.monotonic()
        async for outcome in self._feeder.run(self._batches(iter(steps)), self._steps_ahead):
            request, reports, now = outcome.request, outcome.reports.values(), time.monotonic()
            result = StepResult(
                step=request.step,
                loss=outcome.loss_sum / max(1, request.target_tokens),
                tokens=request.target_tokens,
                lr=request.lr,
                grad_norm=next(iter(reports)).grad_norm,
                compute_s={node: report.compute_s for node, report in outcome.reports.items()},
                links=outcome.links,
                coded=[each for report in reports for each in report.coded],
                reason=self.rates.reason,
                wire_bytes=sum(report.wire_bytes for report in reports),
                staleness=self._plan.staleness,
                coding_s={node: report.coding_s for node, report in outcome.reports.items()},
                link_wait_s={node: report.link_wait_s for node, report in outcome.reports.items()},
            )
            yield result
            self.rates.on_step(outcome)
            self.drift.add(result.tokens, now - previous_at, result.compute_s)
            previous_at = now

    async def evaluate(self) -> Evaluation | None:
        every = evaluation_batches(self._workload.held_out_rows, self._workload.spec.batch_size)
        batches = ((Step(0, 0.0, ""), rows) for rows in every)
        loss_sum, tokens = 0.0, 0
        async for outcome in self._feeder.run(takewhile(lambda _: not self._must_pause(), batches)):
            loss_sum += outcome.loss_sum
            tokens += outcome.request.target_tokens
        return None if self._must_pause() else Evaluation(loss_sum, tokens, outcome.links)

    async def snapshot(self, checkpoint: str) -> None:
        async for _ in self._feeder.run([(Step(0, 0.0, checkpoint), ())]):
            pass

    def receive(self, sender: str, body: Body) -> None:
        if isinstance(body, StepReport):
            self._feeder.accept(sender, body)
        elif isinstance(body, QueueReport):
            self.rates.on_queue_report(body)
        elif isinstance(body, CheckpointSaved):
            self.checkpoints.on_saved(sender, body.checkpoint, body.parts)

    def _steps_ahead(self) -> int:
        """Return how many steps to keep in flight: fewer if slow, since stopping awaits them."""
        is_quick = 0 < self._job.cadence.step_s < _SLOW_STEP_S
        return STEPS_AHEAD if is_quick else 2 + self._plan.staleness

    def _batches(self, steps: Iterator[Step]) -> Iterator[Batch]:
        spec, rows = self._workload.spec, self._workload.train_rows
        while not self._should_pause(self.drift) and (step := next(steps, None)):
            yield step, training_batch(rows, spec.batch_size, spec.seed, step.number)

"""Dispatching to a coded worker that is a pipeline. Its work queue and its data stay here."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from hecopipe.core.seeds import derive_seed
from hecopipe.core.tasks import Notifier, gather_or_cancel
from hecopipe.data.batches import Partitioning, count_targets
from hecopipe.data.rows import TokenSequence
from hecopipe.gradcode.messages import (
    PartitionResult,
    PipelineResult,
    RequestEnd,
    StageTask,
    Task,
    WorkRequest,
    WorkResult,
)
from hecopipe.gradcode.work_queue import WorkQueue
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.coded.dispatcher import DispatchContext, Dispatcher, RoundTrip
from hecopipe.scheduler.training.coded.worker_pipeline import WorkerPipeline
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome
from hecopipe.scheduler.training.strategy import Step
from hecopipe.schema.plan import Plan

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion


class PipelineDispatcher(Dispatcher):
    def __init__(
        self, context: DispatchContext, group: ReplicaGroup[StageClient], plans: dict[str, Plan]
    ) -> None:
        """`plans` has the last plan of each of the job's nodes."""
        super().__init__(context)
        self._queue, self._changed, self._plans = WorkQueue(), Notifier(), plans
        self._pipeline = WorkerPipeline(
            context.job, context.setup, context.compute, group, self._changed.notify
        )
        self._workload, self.usage = self._pipeline.workload, self._pipeline.usage
        self._partitioning = Partitioning.of(len(self._workload.train), context.setup.spec)
        # The weights of the request that waits, and of the one in hand.
        self._offered: WeightVersion | None = None
        self._wanted: WeightVersion | None = None
        self._parts: dict[tuple[int, bool], PartitionResult] = {}
        self._kept: set[int] = set()
        self._is_computing = False  # and not cancelled
        self._summed: Task | None = None  # the task whose results the stages are sending
        self._sent_at, self._sent_bytes = 0.0, 0

    async def load(self) -> None:
        self.description = await self._pipeline.load(self._plans)
        self.plan = self._pipeline.plan

    async def hold(self, rank: int) -> None:
        """Do nothing, since each request brings its own rows."""

    async def run(self) -> None:
        await gather_or_cancel([self._work(), self._pipeline.adapt()])

    def assign(self, request: WorkRequest, version: WeightVersion) -> None:
        self._offered = version
        self._queue.receive(request)
        self._on_news()

    def end_request(self, end: RequestEnd) -> None:
        self._queue.on_request_end(end)
        self._on_news()

    def links(self) -> Links:
        return self._pipeline.links()

    def take_stage_stats(self) -> Sequence[CodecStats]:
        coded, self._pipeline.coded = self._pipeline.coded, []
        return coded

    async def _work(self) -> NoReturn:
        queue = self._queue
        while True:
            if task := queue.finished_task():
                await self._answer(task)
            elif request := queue.take():
                self._wanted = self._offered
                self._kept -= set(() if request.evaluates else queue.expired(self._kept))
            elif (partition := queue.next_partition()) is None:
                await self._changed.wait()
            elif part := await (self._evaluate if queue.request.evaluates else self._train)(
                partition
            ):
                self._parts[partition, queue.request.evaluates] = part
                queue.on_computed(partition)

    def _on_news(self) -> None:
        """Cancel the stages' passes, or their results, once nobody can use them."""
        is_useful = self._queue.is_worth_finishing if self._is_computing else self._queue.is_awaited
        if (self._is_computing or self._summed) and not is_useful:
            self._pipeline.cancel()
            self._is_computing, self._summed = False, None
        self._changed.notify()

    async def _train(self, partition: int) -> PartitionResult | None:
        request, every = self._queue.request, self._workload.train_rows
        rows = [every[index] for index in self._partitioning.rows(partition, request.step)]
        # The stages divide the loss by its own targets, and a worker by the mean partition's.
        scale = (targets := count_targets(rows)) / request.targets
        task = StageTask(0, partition=partition, scale=scale)
        outcome = await self._run(request.step, rows, task, self._queue.task_finished_by(partition))
        if outcome is None:  # some stages may have replaced their old gradient, and others not
            self._queue.forget(partition)
            self._kept.discard(partition)
            return None
        self._kept.add(partition)
        return PartitionResult(partition, request.step, outcome.loss_sum, targets)

    async def _evaluate(self, share: int) -> PartitionResult | None:
        every, spec = self._workload.held_out_rows, self._setup.spec
        indices, count = (
            range(share, len(every), spec.workers or 1),
            spec.of_one_replica().batch_size,
        )
        loss_sum, targets = 0.0, 0
        for start in range(0, len(indices), count):
            rows = [every[index] for index in indices[start : start + count]]
            if not (self._queue.is_worth_finishing and (outcome := await self._run(0, rows))):
                return None
            loss_sum, targets = loss_sum + outcome.loss_sum, targets + count_targets(rows)
        return PartitionResult(share, self._queue.request.step, loss_sum, targets)

    async def _run(
        self,
        step: int,
        rows: Sequence[TokenSequence],
        task: StageTask | None = None,
        summed: Task | None = None,
    ) -> Outcome | None:
        """Run one step request on the stages, which then send their parts of `summed`, if any."""
        request, pipeline = self._queue.request, self._pipeline
        assert self._wanted is not None
        if sent_bytes := await pipeline.prepare_update(self._wanted):
            self._update_sizes.append(sent_bytes)
        task = replace(
            task or StageTask(0),
            kept=tuple(self._kept),
            terms=summed.terms if summed else (),
            bits=request.bits,
            channel_is_full=request.channel_is_full,
            seed=derive_seed(self._setup.spec.seed, request.step, summed.seat if summed else 0),
        )
        started = pipeline.start(Step(step, 0.0, ""), rows, task)
        self._sent_at, self._sent_bytes = time.monotonic(), sent_bytes
        self._is_computing, self._summed = bool(rows), summed
        self._on_news()  # the request may have ended while its weights were encoded
        outcome = await pipeline.finish(started)
        self._is_computing = False
        self._on_news()
        return None if outcome.is_cancelled else outcome

    async def _answer(self, task: Task) -> None:
        request, pipeline = self._queue.request, self._pipeline
        parts = tuple(self._parts[term.partition, request.evaluates] for term in task.terms)
        head = request.round, request.step, task.seat, parts, request.evaluates
        if request.evaluates:
            return self._context.on_result(WorkResult(*head), None)
        if self._summed is not task:
            await self._run(0, (), summed=task)
        await self._changed.wait_for(lambda: not self._summed or bool(pipeline.results()))
        if self._summed is None:
            return None
        self._summed, sent = None, [part for spans, part in pipeline.results() if spans]
        result = PipelineResult(
            *head,
            pieces=tuple(piece for part in sent for piece in part.pieces),
            bits=request.bits,
            noise=sum(part.noise for part in sent) / len(sent),
            held_s=max(part.held_s for part in sent),
            stages=pipeline.results(),
        )
        link_s = max(0.0, time.monotonic() - self._sent_at - result.held_s - pipeline.empty_rtt_s)
        trip = RoundTrip(link_s, self._sent_bytes, sum(map(len, result.pieces)), result.held_s)
        return self._context.on_result(result, trip)

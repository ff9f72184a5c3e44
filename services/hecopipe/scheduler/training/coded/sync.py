"""The sync strategy of gradient coding: workers compute, and the scheduler decodes and updates."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from functools import partial
from itertools import count

from hecopipe.core.tasks import FailureSignal
from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.decoder import make_decoder
from hecopipe.gradcode.messages import GRADIENTS, WorkAck, WorkResult
from hecopipe.link.endpoint import Endpoint
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.adaptation.guard import WorkerDamage
from hecopipe.scheduler.checkpointing.manager import CheckpointManager
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.scheduler.training.coded.pool import Replica, WorkerPool
from hecopipe.scheduler.training.coded.precision import WorkerPrecision
from hecopipe.scheduler.training.coded.requests import RequestRunner
from hecopipe.scheduler.training.coded.setup import CodedSetup
from hecopipe.scheduler.training.coded.usage import WorkerUsage
from hecopipe.scheduler.training.strategy import Evaluation, Step
from hecopipe.schema.status import SCHEDULER


class GradientCodingSync:
    """Runs each step as a request to the workers, and applies it on the parameter server."""

    def __init__(
        self, job: Job, setup: CodedSetup, endpoint: Endpoint, compute: ComputeThread
    ) -> None:
        self._job, self._setup, self._endpoint, self._compute = job, setup, endpoint, compute
        self._server, self._request_ids = setup.server, count(1)
        self.pool = WorkerPool(job, setup, compute, self._receive)
        self._requests = RequestRunner(job, self.pool)
        self._decoder = make_decoder(setup.scheme)
        self._evaluator = make_decoder(setup.shards.evaluation_scheme)
        self.damage, self.usage, self.failure = WorkerDamage(), WorkerUsage(), FailureSignal()
        self._precision = WorkerPrecision(setup.spec, self._server.values, self.damage)
        self.checkpoints = CheckpointManager(job, [SCHEDULER], self.failure)
        self._writes: set[asyncio.Task[None]] = set()
        self._loss = 0.0
        self.wire_bytes = 0  # `sent_bytes` at the last step, or at the start of training

    @property
    def sent_bytes(self) -> int:
        return self._endpoint.wire_bytes + sum(u.wire_bytes for u in self.usage.latest.values())

    async def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]:
        for step in steps:
            if (result := await self._run_step(step)) is None:
                return
            self.wire_bytes = self.sent_bytes
            yield result
            self.damage.on_step(step.number, result.loss, self._job.totals.evaluations[0]["loss"])
            if step.checkpoint:
                await self.snapshot(step.checkpoint)

    async def evaluate(self) -> Evaluation | None:
        await self._compute.call(self._server.refine_for_evaluation)
        request = self._evaluator.begin(next(self._request_ids), self._job.status.step + 1)
        request = replace(request, evaluates=True)
        decoded = await self._requests.run(self._evaluator, request, self._server.version)
        if decoded is None:
            return None
        # A later evaluation's bytes count, since its weights are the next step's.
        if not self._job.has_trained:
            self.wire_bytes = self.sent_bytes
        self.usage.take_compute_s()
        parts = decoded.fresh_parts
        correct = sum(p.correct for p in parts) if self._setup.workload.dataset.labels else None
        loss_sum, targets = sum(p.loss_sum for p in parts), sum(p.targets for p in parts)
        return Evaluation(loss_sum, targets, self.usage.links(), correct)

    async def snapshot(self, checkpoint: str) -> None:
        snapshot = await self._compute.call(partial(self._server.snapshot, checkpoint))

        async def write() -> None:
            parts = await asyncio.to_thread(snapshot.write, self._job.catalog.checkpoint_store)
            self.checkpoints.on_saved(SCHEDULER, checkpoint, parts)

        self._writes = {each for each in self._writes if not each.done()}
        self._writes.add(self.failure.start(write()))

    async def close(self) -> None:
        self.checkpoints.close()
        await asyncio.gather(*self._writes, return_exceptions=True)

    async def _run_step(self, step: Step) -> StepResult | None:
        server, precision = self._server, self._precision
        request = replace(
            self._decoder.begin(next(self._request_ids), step.number),
            targets=max(1, self._setup.workload.tokens_in(step.number)) / self._setup.scheme.n,
            bits=precision.decision.bits[GRADIENTS],
            channel_is_full=precision.decision.channel_is_full,
        )
        if not (decoded := await self._requests.run(self._decoder, request, server.version)):
            return None
        ranks, reason = self.pool.ranks, precision.decision.reason
        stragglers = tuple(dict.fromkeys(ranks[r].name for r in decoded.stragglers if r in ranks))
        weights = server.values, server.bits, server.noise
        precision.on_step(coded := self.usage.take_codec_stats(self.pool.replicas, *weights))
        update = partial(server.step, decoded.weighted, step.lr, precision.weight_bits)
        grad_norm = await self._compute.call(update)
        # The end of an epoch may leave no targets to the workers that answered.
        if targets := sum(part.targets for part in decoded.fresh_parts):
            self._loss = sum(part.loss_sum for part in decoded.fresh_parts) / targets
        return StepResult(
            step=step.number,
            loss=self._loss,
            tokens=targets,
            lr=step.lr,
            grad_norm=grad_norm,
            compute_s=self.usage.take_compute_s(),
            links=self.usage.links(),
            coded=coded,
            reason=reason,
            staleness=decoded.staleness,
            stragglers=stragglers,
        )

    def _receive(self, replica: Replica, message: Body) -> None:
        if isinstance(message, WorkAck | WorkResult):
            self.usage.on_usage(replica, message.usage)
        if replica.dispatcher and isinstance(message, WorkAck):
            replica.dispatcher.on_ack()
        elif replica.dispatcher and isinstance(message, WorkResult):
            (self._evaluator if message.evaluates else self._decoder).accept(message)
            if not message.evaluates:
                self.usage.results.append(message)
                if trip := replica.dispatcher.trip_of(message):
                    self._precision.trips.append(trip)
            self.pool.changed.notify()

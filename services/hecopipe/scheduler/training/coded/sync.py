"""The sync strategy of gradient coding: workers compute, and the scheduler decodes and updates."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.decoder import make_decoder
from hecopipe.gradcode.messages import GRADIENTS, Usage, WorkResult
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.adaptation.guard import WorkerDamage
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.scheduler.training.coded.dispatcher import DispatchContext, RoundTrip
from hecopipe.scheduler.training.coded.pool import WorkerPool
from hecopipe.scheduler.training.coded.precision import WorkerPrecision
from hecopipe.scheduler.training.coded.requests import RequestRunner
from hecopipe.scheduler.training.coded.server_sync import ServerSync
from hecopipe.scheduler.training.coded.setup import CodedSetup
from hecopipe.scheduler.training.coded.usage import WorkerUsage
from hecopipe.scheduler.training.strategy import Evaluation, Step
from hecopipe.schema.status import HeldPartitions


class GradientCodingSync(ServerSync):
    """Runs each step as a request to the workers, and applies it on the parameter server."""

    def __init__(
        self, job: Job, setup: CodedSetup, supervisor: Supervisor, compute: ComputeThread
    ) -> None:
        super().__init__(job, setup, supervisor, compute)
        self._setup, self._server, self._request_ids = setup, setup.server, count(1)
        self.pool = WorkerPool(DispatchContext(job, setup, compute, self._on_result))
        self._requests = RequestRunner(job, self.pool)
        self._decoder = make_decoder(setup.scheme)
        self._evaluator = make_decoder(setup.evaluation_scheme)
        self._damage, self.usage = WorkerDamage(setup.spec), WorkerUsage(self.pool)
        self._precision = WorkerPrecision(setup.tolerance_share, self._server.values, self._damage)
        self._loss = 0.0

    @property
    def error(self) -> Exception | None:
        return self.pool.error

    async def run_workers(self, first: Sequence[Sequence[Member]]) -> None:
        await self.pool.run(self._supervisor, first)

    async def wait_until_loaded(self) -> None:
        await self.pool.wait_until_loaded()

    def damage(self, coded: CodecStats) -> float:
        return self._damage(coded)

    def holdings(self) -> tuple[HeldPartitions, ...]:
        return self.pool.holdings()

    def usage_by_node(self) -> Iterator[tuple[str, Usage]]:
        return (each for replica in self.pool.history for each in replica.usage.items())

    async def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]:
        for step in steps:
            if (result := await self._run_step(step)) is None:
                return
            self.wire_bytes = self.sent_bytes
            yield result
            self._damage.on_step(step.number, result.loss, self._job.totals.evaluations[0]["loss"])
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
        late = (m.name for r in decoded.stragglers if r in ranks for m in ranks[r].members)
        stragglers = tuple(dict.fromkeys(late))
        weights = server.values, server.bits, server.noise
        precision.on_step(coded := self.usage.take_codec_stats(*weights))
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
            coded=coded + self.usage.take_stage_stats(),
            reason=reason,
            staleness=decoded.staleness,
            stragglers=stragglers,
        )

    def _on_result(self, result: WorkResult, trip: RoundTrip | None) -> None:
        (self._evaluator if result.evaluates else self._decoder).accept(result)
        if not result.evaluates:
            self.usage.results.append(result)
        if trip:
            self._precision.trips.append(trip)
        self.pool.changed.notify()

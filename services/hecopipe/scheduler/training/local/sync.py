"""The sync strategy of local steps: workers update their own weights, which are averaged."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, NoReturn, cast

from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.data.batches import evaluation_batches
from hecopipe.gradcode.messages import Usage
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.adaptation.guard import pipeline_damage
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import Links, StepResult
from hecopipe.scheduler.training.coded.server_sync import ServerSync
from hecopipe.scheduler.training.coded.setup import WorkerSetup
from hecopipe.scheduler.training.coded.usage import between_stages
from hecopipe.scheduler.training.local.ledger import ShareLedger
from hecopipe.scheduler.training.local.pool import LocalPool
from hecopipe.scheduler.training.local.replica import LocalReplica
from hecopipe.scheduler.training.local.rounds import AveragingRounds
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome
from hecopipe.scheduler.training.strategy import Evaluation, Step
from hecopipe.scheduler.workloads.workload import Workload
from hecopipe.schema.status import LOCAL_STEPS_REASON, HeldPartitions

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.text import TextWorkload
    from hecopipe.training.updates.averaging import AveragingServer

_TICK_S = 0.25
_EVALUATIONS_AHEAD = 2


class LocalSetup(WorkerSetup):
    server: AveragingServer

    def __init__(self, workload: Workload) -> None:
        """Load the trainable weights. Call this on the compute thread."""
        from hecopipe.training.updates.averaging import AveragingServer

        self.server = AveragingServer(workload.load_learner(workload.spec), workload.spec)
        super().__init__(workload, workload.spec)


class LocalStepsSync(ServerSync):
    def __init__(
        self, job: Job, setup: LocalSetup, supervisor: Supervisor, compute: ComputeThread
    ) -> None:
        super().__init__(job, setup, supervisor, compute)
        self._server, self._spec = setup.server, setup.spec
        self._pool: LocalPool = LocalPool(job, setup, compute, lambda: self._rounds.base)
        self._rounds = AveragingRounds(self._pool, setup.server, setup.spec, compute)
        self._counted_s = defaultdict[str, float](float)
        self._loss = 0.0

    @property
    def error(self) -> Exception | None:
        return self._pool.error

    async def run_workers(self, first: Sequence[Sequence[Member]]) -> None:
        pool = self._pool
        workers, step = self._spec.workers or 1, self._job.status.step
        pool.ledger = ShareLedger(workers, self._server.ledger or [[step * workers]])
        # A merge must end even when the last worker is lost, so that the weights can be saved.
        await run_guarded(self._rounds.run(), self._keep_workers(first), self._tick())

    async def wait_until_loaded(self) -> None:
        await self._pool.wait_until_loaded()

    def damage(self, coded: CodecStats) -> float:
        """Count only the stages' tensors: what rounding takes from a change is sent later."""
        return pipeline_damage(self._spec)(coded) if coded.cut else 0.0

    def holdings(self) -> tuple[HeldPartitions, ...]:
        return self._pool.holdings()

    def usage_by_node(self) -> Iterator[tuple[str, Usage]]:
        return self._pool.usage_by_node()

    async def train(self, steps: Iterable[Step]) -> AsyncIterator[StepResult]:
        pool = self._pool
        for step in steps:
            while True:
                if self._must_pause():
                    return
                pool.hand_out(step.last)
                is_merged = step.number < step.last or pool.ledger.is_merged_up_to(step.last)
                if pool.ledger.has_step and is_merged:
                    break
                self._show_wait()
                await pool.changed.wait()
            self._show_wait()
            self.wire_bytes = self.sent_bytes
            yield self._result(step)
            if step.checkpoint:
                await self.snapshot(step.checkpoint)

    async def evaluate(self) -> Evaluation | None:
        """Evaluate the averaged weights. A batch whose worker goes silent is given to another."""
        pool, workload = self._pool, cast("TextWorkload", self.setup.workload)
        pool.set_patience(is_needed=False)
        await self._compute.call(self._server.refine_for_evaluation)
        rows = self._spec.of_one_replica().batch_size
        batches = dict(enumerate(evaluation_batches(workload.held_out_rows, rows)))
        given: dict[int, LocalReplica] = {}
        done: dict[int, Outcome] = {}
        are_reset: set[LocalReplica] = set()

        def keep(number: int, outcome: Outcome) -> None:
            done.setdefault(number, outcome)

        while len(done) < len(batches):
            if self._must_pause():
                return None
            present = pool.present
            free = (n for n in batches if n not in done and given.get(n) not in present)
            replica = min(present, key=lambda each: each.queued, default=None)
            if replica and replica not in are_reset:
                are_reset.add(replica)
                await replica.reset(self._rounds.base)
            elif replica and replica.queued < _EVALUATIONS_AHEAD and (n := next(free, -1)) >= 0:
                given[n] = replica
                replica.evaluate(batches[n], partial(keep, n))
            else:
                await pool.changed.wait()
        if not self._job.has_trained:
            self.wire_bytes = self.sent_bytes
        loss_sum = sum(done[number].loss_sum for number in batches)
        targets = sum(outcome.request.target_tokens for outcome in done.values())
        return Evaluation(loss_sum, targets, self._links())

    async def snapshot(self, checkpoint: str) -> None:
        async with self._rounds.lock:
            self._server.ledger = self._pool.ledger.saved()
            await super().snapshot(checkpoint)

    async def _keep_workers(self, first: Sequence[Sequence[Member]]) -> None:
        try:
            await self._pool.run(self._supervisor, first)
        except Exception as error:
            self._pool.error = error
        await asyncio.Event().wait()

    async def _tick(self) -> NoReturn:
        """Wake the loops, since nothing tells them of a silent node, a stop or a deadline."""
        while True:
            await asyncio.sleep(_TICK_S)
            self._pool.changed.notify()

    def _must_pause(self) -> bool:
        return bool(self._job.should_stop.is_set() or self._pool.error)

    def _show_wait(self) -> None:
        pool, detail = self._pool, "training"
        if not pool.replicas:
            detail = "waiting for a new worker"
        elif not pool.present:
            detail = "no worker can be reached; they train on, and are merged when they are back"
        if detail != self._job.status.detail:
            self._job.update(detail=detail)

    def _links(self) -> Links:
        return {ends: k for each in self._pool.present for ends, k in each.pipeline.links().items()}

    def _result(self, step: Step) -> StepResult:
        pool, rounds, scores = self._pool, self._rounds, self._pool.ledger.take_step()
        if targets := sum(each.targets for each in scores):
            self._loss = sum(each.loss_sum for each in scores) / targets
        compute_s, between = defaultdict[str, float](float), list[CodecStats]()
        for node, usage in self.usage_by_node():
            compute_s[node] += usage.compute_s
        for pipeline in (replica.pipeline for replica in pool.replicas):
            between, pipeline.coded = between + pipeline.coded, []
        new_s = {node: seconds - self._counted_s[node] for node, seconds in compute_s.items()}
        self._counted_s, staleness, rounds.most_steps = compute_s, rounds.most_steps, 0
        away = (replica for replica in pool.replicas if not replica.is_present)
        return StepResult(
            step=step.number,
            loss=self._loss,
            tokens=targets,
            lr=step.lr,
            grad_norm=fmean(each.grad_norm for each in scores),
            compute_s=new_s,
            links=self._links(),
            coded=rounds.take_codec_stats() + between_stages(between),
            reason=LOCAL_STEPS_REASON,
            staleness=staleness,
            stragglers=tuple(member.name for replica in away for member in replica.members),
        )

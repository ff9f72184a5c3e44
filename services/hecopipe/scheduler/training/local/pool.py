"""The workers of a job with local steps: loading them, and giving each its shares of the data."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hecopipe.core.errors import RetryableError
from hecopipe.core.tasks import Notifier, gather_or_cancel
from hecopipe.core.threads import ComputeThread
from hecopipe.data.batches import Partitioning
from hecopipe.gradcode.messages import Usage
from hecopipe.link.link import GIVE_UP_S
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.replacement import ReplacementPolicy
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.training.coded.setup import WorkerSetup
from hecopipe.scheduler.training.coded.worker_pipeline import WorkerPipeline
from hecopipe.scheduler.training.local.ledger import Score, ShareLedger
from hecopipe.scheduler.training.local.replica import Base, LocalReplica
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome
from hecopipe.scheduler.training.strategy import Step
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import HeldPartitions

# A worker is sent this much work ahead. A longer outage stops it, as does the bound on its drift.
_AHEAD_S = 150.0
_MIN_AHEAD_STEPS = 3
_MIN_GRACE_S, _POLL_S = 10.0, 0.1


class LocalPool:
    def __init__(
        self, job: Job, setup: WorkerSetup, compute: ComputeThread, base: Callable[[], Base]
    ) -> None:
        """`base` returns the newest averaged weights."""
        self._job, self._setup, self._compute, self._base = job, setup, compute, base
        self._spec, self._count = setup.spec, setup.spec.workers or 1
        self._partitioning = Partitioning.of(len(setup.workload.train), setup.spec)
        self.ledger, self.changed = ShareLedger(self._count), Notifier()
        self.replicas: list[LocalReplica] = []  # those that are loaded
        self.error: Exception | None = None
        self._usage: list[dict[str, Usage]] = []  # of lost workers too
        self._plans: dict[str, Plan] = {}

    @property
    def present(self) -> list[LocalReplica]:
        return [replica for replica in self.replicas if replica.is_present]

    async def run(self, supervisor: Supervisor, first: Sequence[Sequence[Member]]) -> None:
        """Keep the job's number of workers running, as far as there are nodes, until one raises."""
        is_any_loaded = partial(bool, self.replicas)
        policy = ReplacementPolicy(self._job, supervisor.registry, first, is_any_loaded)
        keep = partial(supervisor.run, policy, StageClient, self._run_replica)
        await gather_or_cancel(keep() for _ in range(self._count))

    async def wait_until_loaded(self) -> None:
        """Wait for one worker, and a while longer for the rest: a late one needs all weights."""
        started, give_up_at = time.monotonic(), math.inf
        while len(self.replicas) < self._count and (now := time.monotonic()) < give_up_at:
            if self.error:
                raise self.error
            if self.replicas:
                give_up_at = min(give_up_at, now + max(now - started, _MIN_GRACE_S))
            await asyncio.sleep(_POLL_S)

    def hand_out(self, last_step: int) -> None:
        """Give each free share to the worker that would finish it first, so all end together."""
        timed_s = [replica.step_s for replica in self.present if replica.step_s]
        ahead_s = min(_AHEAD_S, min(timed_s, default=0) * self._spec.max_drift_steps / 2)
        left_s = self._left_s(last_step)

        def done_in_s(replica: LocalReplica) -> float:
            return (replica.queued + 1) * (replica.step_s or min(timed_s, default=1))

        def has_room(replica: LocalReplica) -> bool:
            # A change ends with the steps that were queued when it was asked for, at the latest.
            is_short = replica.queued < self._spec.min_local_steps
            if replica.step_s:
                is_short |= done_in_s(replica) <= ahead_s
                is_short &= done_in_s(replica) <= left_s
            may_drift = len(replica.unmerged) < self._spec.max_drift_steps
            return may_drift and (is_short or replica.queued < _MIN_AHEAD_STEPS)

        while self.ledger.count_free(last_step) and (able := list(filter(has_room, self.present))):
            self._give_share(min(able, key=done_in_s))
        self.set_patience(is_needed=any(not each.unmerged for each in self.present))

    def set_patience(self, *, is_needed: bool) -> None:
        """Wait for a worker that is cut off only while the others have something else to do."""
        for replica in self.replicas:
            for member in replica.members:
                # A moment more, since after an outage not all nodes are back at once.
                soon_s = min(member.patience_s, member.silent_s + _MIN_GRACE_S)
                member.patience_s = soon_s if is_needed else self._spec.patience_s
            if is_needed and replica.unmerged and replica.broken_s > GIVE_UP_S:
                names = " and ".join(member.name for member in replica.members)
                replica.pipeline.fail(RetryableError(f"a link between {names} has no answer"))

    def rate_of(self, share: int) -> float:
        spec, workload, (_, step) = self._spec, self._setup.workload, self.ledger.place_of(share)
        # Adam's step on an n-th of a batch gains 1 / sqrt(n) as much: see docs/design/replicas.md.
        peak_lr = spec.peak_lr * math.sqrt(self._count)
        return learning_rate(step, workload.steps, peak_lr, spec.warmup_steps, workload.start.step)

    def holdings(self) -> tuple[HeldPartitions, ...]:
        plans = (replica.pipeline.plan for replica in self.replicas)
        return tuple(
            HeldPartitions(node, (), plan.layers_of(node), tuple(plan.nodes))
            for plan in plans
            for node in plan.nodes
        )

    def usage_by_node(self) -> Iterator[tuple[str, Usage]]:
        return (each for usage in self._usage for each in usage.items())

    def _left_s(self, last_step: int) -> float:
        """Return when the shares would all be done, if workers that are cut off come back."""
        timed, steps = (
            [r for r in self.replicas if r.step_s],
            float(self.ledger.count_free(last_step)),
        )
        for replica in timed:
            away_s = 0 if replica.is_present else max(each.silent_s for each in replica.members)
            steps += max(0.0, replica.queued - away_s / replica.step_s)
        return steps / sum(1 / replica.step_s for replica in timed) if timed else 0.0

    def _give_share(self, replica: LocalReplica) -> None:
        workload, share = replica.pipeline.workload, self.ledger.take()
        partition, step = self.ledger.place_of(share)
        rows = [workload.train_rows[index] for index in self._partitioning.rows(partition, step)]
        lr = self.rate_of(share)

        def on_outcome(outcome: Outcome) -> None:
            grad_norm = next(iter(outcome.reports.values())).grad_norm
            score = Score(outcome.loss_sum, outcome.request.target_tokens, grad_norm)
            self.ledger.on_report(share, score)

        replica.train(share, Step(step, lr, ""), rows, on_outcome)

    async def _run_replica(self, group: ReplicaGroup[StageClient]) -> None:
        job = self._job
        pipeline = WorkerPipeline(job, self._setup, self._compute, group, self.changed.notify)
        job.note(await pipeline.load(self._plans))
        replica = LocalReplica(pipeline, tuple(group.members), self._spec, self.changed)
        await replica.reset(self._base())
        self._usage.append(pipeline.usage)
        self.replicas.append(replica)
        try:
            job.update(holdings=self.holdings())
            self.changed.notify()
            await gather_or_cancel([replica.run(), pipeline.adapt()])
        finally:
            self.replicas.remove(replica)
            self.ledger.give_back(replica.unmerged.values())
            job.update(holdings=self.holdings())
            self.changed.notify()

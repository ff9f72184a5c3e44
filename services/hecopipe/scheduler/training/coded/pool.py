"""A coded job's workers: loading each one, and keeping every rank assigned to one of them."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from hecopipe.core.tasks import Notifier, gather_or_cancel, run_guarded
from hecopipe.gradcode.messages import Usage
from hecopipe.gradcode.ranks import next_assignment
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.cluster.worker_client import WorkerClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.replacement import ReplacementPolicy
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.training.coded.dispatcher import DispatchContext, Dispatcher
from hecopipe.scheduler.training.coded.node_dispatcher import NodeDispatcher
from hecopipe.scheduler.training.coded.pipeline_dispatcher import PipelineDispatcher
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import HeldPartitions, JobState

_POLL_S = 0.1
_MIN_GRACE_S = 10.0


@dataclass(eq=False)
class Replica:
    """One worker. It is kept after a loss, so only its dispatcher may hold links or weights."""

    members: Sequence[Member]
    dispatcher: Dispatcher | None = None  # while it is loaded
    usage: dict[str, Usage] = field(default_factory=dict)  # by node

    @property
    def name(self) -> str:
        return _name_of(self.members)

    @property
    def is_present(self) -> bool:
        return self.dispatcher is not None and all(m.state != "silent" for m in self.members)

    def holdings(self, partitions: tuple[int, ...]) -> list[HeldPartitions]:
        if not (plan := self.dispatcher and self.dispatcher.plan):
            return [HeldPartitions(self.name, partitions)]
        nodes = tuple(plan.nodes)
        return [HeldPartitions(node, partitions, plan.layers_of(node), nodes) for node in nodes]


class WorkerPool:
    """Runs one supervised replica for each rank."""

    def __init__(self, context: DispatchContext) -> None:
        self._context, self._job, self._setup = context, context.job, context.setup
        self.changed = Notifier()  # a result has come, or `ranks` or `error` has changed
        self.replicas: list[Replica] = []
        self.history: list[Replica] = []  # with those that were lost
        self._plans: dict[str, Plan] = {}  # each node's latest
        self.ranks: dict[int, Replica] = {}
        self.error: Exception | None = None  # why the job cannot go on
        self._assigned: dict[int, str] = {}  # these enter `ranks` once their shards have arrived

    async def run(self, supervisor: Supervisor, first: Sequence[Sequence[Member]]) -> None:
        """Keep one replica running for each rank, as far as there are nodes."""
        self._assigned = {rank: _name_of(members) for rank, members in enumerate(first)}
        policy = ReplacementPolicy(self._job, supervisor.registry, first, lambda: bool(self.ranks))
        client: Any = StageClient if self._setup.spec.has_pipelined_workers else WorkerClient
        keep = partial(supervisor.run, policy, client, self._run_replica)
        try:
            await run_guarded(self._assign_ranks(), *(keep() for _ in range(self._setup.scheme.n)))
        except Exception as error:  # the trainer pauses, so that its weights can still be saved
            self.error = error
            self.changed.notify()
        await asyncio.Event().wait()

    async def wait_until_loaded(self) -> None:
        """Wait for a quorum, and a while longer for the rest: a late worker needs all weights."""
        scheme, started, give_up_at = self._setup.scheme, time.monotonic(), math.inf
        while len(self.ranks) < scheme.n and (now := time.monotonic()) < give_up_at:
            if self.error:
                raise self.error
            if len(self.ranks) >= scheme.n - scheme.s:
                give_up_at = min(give_up_at, now + max(now - started, _MIN_GRACE_S))
            if self.ranks and now - started > _MIN_GRACE_S:
                late = [name for rank, name in self._assigned.items() if rank not in self.ranks]
                self._job.enter(JobState.LOADING, f"loading {', '.join(late) or 'the workers'}")
            await asyncio.sleep(_POLL_S)

    def holdings(self) -> tuple[HeldPartitions, ...]:
        held: dict[Replica, set[int]] = {}
        for rank, replica in sorted(self.ranks.items()):
            held.setdefault(replica, set()).update(self._setup.scheme.holds(rank))
        return tuple(each for r, own in held.items() for each in r.holdings(tuple(sorted(own))))

    async def _assign_ranks(self) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            for replica in self.replicas:
                if replica.dispatcher and not replica.is_present:  # another can be there sooner
                    self._unassign_pending(replica)
            present = [replica.name for replica in self.replicas if replica.is_present]
            while move := next_assignment(self._setup.scheme, self._assigned, present):
                self._assigned[move[0]] = move[1]
            if self.holdings() != self._job.status.holdings:
                self._job.update(holdings=self.holdings())

    async def _run_replica(self, group: ReplicaGroup[Any]) -> None:
        self.replicas.append(replica := Replica(tuple(group.members)))
        self.history.append(replica)
        try:
            dispatcher: Dispatcher
            if self._setup.spec.has_pipelined_workers:
                dispatcher = PipelineDispatcher(self._context, group, self._plans)
            else:
                dispatcher = NodeDispatcher(self._context, group)
            await dispatcher.load()
            replica.dispatcher, replica.usage = dispatcher, dispatcher.usage
            await gather_or_cancel([dispatcher.run(), self._take_ranks(replica, dispatcher)])
        finally:
            replica.dispatcher = None
            self.replicas.remove(replica)
            self.ranks = {rank: each for rank, each in self.ranks.items() if each is not replica}
            self._unassign_pending(replica)

    async def _take_ranks(self, replica: Replica, dispatcher: Dispatcher) -> NoReturn:
        while True:
            assigned = [rank for rank, name in self._assigned.items() if name == replica.name]
            rank = next((rank for rank in assigned if self.ranks.get(rank) is not replica), None)
            if rank is None:
                await asyncio.sleep(_POLL_S)
                continue
            await dispatcher.hold(rank)
            if self._assigned.get(rank) != replica.name:
                continue
            held = HeldPartitions(replica.name, tuple(self._setup.scheme.holds(rank)))
            if replica in self.ranks.values():
                self._job.note(f"{replica.name} takes on {held} as well")
            else:
                self._job.note(f"{replica.name}: {held} ({dispatcher.description})")
            self.ranks[rank] = replica
            self._job.update(holdings=self.holdings())
            self.changed.notify()

    def _unassign_pending(self, replica: Replica) -> None:
        kept = {rank: name for rank, name in self._assigned.items() if name != replica.name}
        self._assigned = {rank: each.name for rank, each in self.ranks.items()} | kept


def _name_of(members: Sequence[Member]) -> str:
    return "+".join(member.name for member in members)

"""A coded job's workers: loading each one, and keeping every rank assigned to one of them."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

from hecopipe.core.tasks import Notifier, gather_or_cancel, run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.gradcode.messages import Shard
from hecopipe.gradcode.ranks import next_assignment
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.cluster.worker_client import Loaded, WorkerClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.replacement import ReplacementPolicy
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.training.coded.dispatcher import TaskDispatcher
from hecopipe.scheduler.training.coded.setup import CodedSetup
from hecopipe.schema.status import HeldPartitions, JobState, size
from hecopipe.storage.files import FileStore

_Group = ReplicaGroup[WorkerClient]
_OnMessage = Callable[["Replica", Body], None]

_POLL_S = 0.1
_MIN_GRACE_S = 10.0


@dataclass(eq=False)
class Replica:
    """One worker. It is kept after a loss, so only its dispatcher may hold links or weights."""

    name: str
    member: Member
    dispatcher: TaskDispatcher | None = None  # while it is loaded
    shards: set[Shard] = field(default_factory=set)

    @property
    def is_present(self) -> bool:
        return self.dispatcher is not None and self.member.state != "silent"


class WorkerPool:
    """Runs one supervised replica for each rank. `on_message` gets what a worker sends."""

    def __init__(
        self, job: Job, setup: CodedSetup, compute: ComputeThread, on_message: _OnMessage
    ) -> None:
        self._job, self._setup, self._compute, self._on_message = job, setup, compute, on_message
        self.changed = Notifier()  # a result has come, or `ranks` or `error` has changed
        self.replicas: list[Replica] = []
        self.ranks: dict[int, Replica] = {}
        self.error: Exception | None = None  # why the job cannot go on
        self._assigned: dict[int, str] = {}  # these enter `ranks` once their shards have arrived

    async def run(self, supervisor: Supervisor, first: Sequence[Member]) -> None:
        """Keep one replica running for each rank, as far as there are nodes."""
        self._assigned = {rank: member.name for rank, member in enumerate(first)}
        policy = ReplacementPolicy(self._job, supervisor.registry, first, lambda: bool(self.ranks))
        keep = partial(supervisor.run, policy, WorkerClient, self._run_replica)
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
        held: dict[str, set[int]] = {}
        for rank, replica in sorted(self.ranks.items()):
            held.setdefault(replica.name, set()).update(self._setup.scheme.holds(rank))
        return tuple(HeldPartitions(name, tuple(sorted(each))) for name, each in held.items())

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

    async def _run_replica(self, group: _Group) -> None:
        (client,), setup, workload = group.nodes.values(), self._setup, self._setup.workload
        self.replicas.append(replica := Replica(client.name, group.members[0]))
        try:
            files = FileStore(self._job.folder / "received")
            receive = partial(self._on_message, replica)
            group.connect(group.nodes, setup.spec.carrier, lambda _, body: receive(body), files)
            model, dataset = workload.reference, workload.dataset
            missing = await client.open(group.plan_id, model, setup.spec, dataset)
            paths = {file: workload.model_folder / file.name for file in missing}
            await client.send_model(group.exchange, paths, self._job.note)
            loaded, version = await client.load(group.plan_id), setup.server.version
            known = version if loaded.checksum == version.checksum else None
            replica.dispatcher = TaskDispatcher(client.name, group.exchange, self._compute, known)
            del version, known  # the dispatcher keeps a version for only as long as it needs it
            taking_ranks = self._take_ranks(replica, group, loaded)
            await gather_or_cancel([replica.dispatcher.run(), taking_ranks])
        finally:
            replica.dispatcher = None
            self.replicas.remove(replica)
            self.ranks = {rank: each for rank, each in self.ranks.items() if each is not replica}
            self._unassign_pending(replica)

    async def _take_ranks(self, replica: Replica, group: _Group, loaded: Loaded) -> NoReturn:
        while True:
            assigned = [rank for rank, name in self._assigned.items() if name == replica.name]
            rank = next((rank for rank in assigned if self.ranks.get(rank) is not replica), None)
            if rank is None:
                await asyncio.sleep(_POLL_S)
                continue
            await self._send_shards(replica, group, rank)
            if self._assigned.get(rank) != replica.name:
                continue
            held = HeldPartitions(replica.name, tuple(self._setup.scheme.holds(rank)))
            if replica in self.ranks.values():
                self._job.note(f"{replica.name} takes on {held} as well")
            else:
                how = f"{size(loaded.weight_bytes)}, {loaded.compute} compute"
                self._job.note(f"{replica.name}: {held} ({how})")
            self.ranks[rank] = replica
            self._job.update(holdings=self.holdings())
            self.changed.notify()

    async def _send_shards(self, replica: Replica, group: _Group, rank: int) -> None:
        shards = self._setup.shards
        needed = [shard for shard in shards.of(rank) if shard not in replica.shards]
        for file in (shard.file for shard in needed):
            await group.exchange.send_file(replica.name, shards.folder / file.name, file)
        await group.nodes[replica.name].hold(group.plan_id, needed)
        replica.shards.update(needed)

    def _unassign_pending(self, replica: Replica) -> None:
        kept = {rank: name for rank, name in self._assigned.items() if name != replica.name}
        self._assigned = {rank: each.name for rank, each in self.ranks.items()} | kept

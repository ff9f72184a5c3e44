"""One replica that generates. After a failure it is loaded again on the nodes that are left."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError, InputError, RetryableError
from hecopipe.core.tasks import gather_or_cancel
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.decoding import Answer, Call, Decode, Forget
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES
from hecopipe.scheduler.replicas.weights import WeightDistributor
from hecopipe.schema.plan import Plan, Segment
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import ServedModel

_POLL_S = 0.1


class Interrupted(Exception):
    """The plan has ended, and the stages have lost their KV caches."""


class Deployment:
    """A served model's replica. It is both the supervisor's work (`serve`) and its policy."""

    def __init__(
        self,
        served: ServedModel,
        registry: Registry,
        store: FileStore,
        report: Callable[[str], None],
    ) -> None:
        self.served, self._planning, self._report = served, served.planning(), report
        self._registry, self._store = registry, store
        self.plan: Plan | None = None
        self.is_ready, self.lacks_nodes = asyncio.Event(), False
        self._exchange: Exchange | None = None
        self._awaited: dict[int, asyncio.Future[Answer]] = {}
        self.sequence_ids, self._failures = count(1), 0  # failures since the last answer

    async def ask(self, request: Decode | Call, stage: int = 0) -> Answer:
        """Send a request to a loaded stage and await its answer, or raise `Interrupted`."""
        assert self.plan and self._exchange
        answered = self._awaited[request.sequence] = asyncio.get_running_loop().create_future()
        try:
            self._exchange.send(self.plan.nodes[stage], request)
            answer: Answer = await answered
        finally:
            del self._awaited[request.sequence]
        if answer.error:
            raise (InputError if answer.is_bad_input else HecopipeError)(answer.error)
        self._failures = 0
        return answer

    def free(self, sequence: int) -> None:
        """Tell the stages to drop a sequence's KV cache."""
        if self.plan and self._exchange:
            for node in self.plan.nodes:
                self._exchange.send(node, Forget(sequence))

    async def select(self) -> Sequence[Member]:
        wanted, began = self.served.spec.stages, time.monotonic()
        needed = 1 if self.plan else wanted or 1  # after a loss, any that are left will do
        while len(idle := self._registry.idle("stage")) < needed:
            if self.plan and time.monotonic() - began > self._registry.grace_s:
                raise HecopipeError("all nodes are lost: start one, and load the model again")
            self._report(f"waiting for nodes: {len(idle)} of {needed} are here")
            self.lacks_nodes = True
            await asyncio.sleep(_POLL_S)
        self.lacks_nodes = False
        idle.sort(key=lambda member: not (self.plan and member.name in self.plan.nodes))
        return idle[: wanted or self.served.model.blocks]

    async def recover(self, error: Exception, members: Sequence[Member]) -> None:
        if not isinstance(error, RetryableError):
            raise error
        self._failures += 1
        if self._failures >= MAX_FAILURES:
            raise HecopipeError(f"{error}: that is {MAX_FAILURES} failures in a row") from None
        self._report(f"{error}: loading the stages again")
        self._planning.forget_paths(error.node)
        await self._registry.find_lost(members)

    async def serve(self, group: ReplicaGroup[StageClient]) -> None:
        """Load the model on these nodes, and keep it there until this is cancelled."""
        try:
            self.plan, self._exchange = await self._load(group), group.exchange
            self.is_ready.set()
            await asyncio.Event().wait()
        finally:
            self.is_ready.clear()
            self._exchange = None
            for answered in (each for each in self._awaited.values() if not each.done()):
                answered.set_exception(Interrupted())

    async def _load(self, group: ReplicaGroup[StageClient]) -> Plan:
        served, report = self.served, self._report
        report("measuring the nodes and links")
        self._planning.use(group.nodes, group.members)
        may_leave_out = bool(self.plan or not served.spec.stages)
        plan = await self._planning.plan(self.plan, 0, may_leave_out=may_leave_out)
        group.connect(plan.nodes, served.spec.carrier, self._receive, self._store)
        frozen = self._planning.spec.frozen
        report("loading the stages" + f", in {frozen} to fit" * (frozen != served.spec.frozen))
        weights = WeightDistributor(
            group,
            served.model,
            self._planning.spec,
            plan,
            note=report,
            progress=report,
            serves=True,
        )

        async def provide(segment: Segment) -> None:
            if served.adapter is None:
                return await weights.open(segment.node)
            file, path = await asyncio.to_thread(served.adapter.of, segment)
            await weights.open(segment.node, adapter=file)
            return await group.exchange.send_file(segment.node, path, file)

        await gather_or_cancel(map(provide, plan.segments))
        await gather_or_cancel(group.nodes[name].load(group.plan_id) for name in plan.nodes)
        return plan

    def _receive(self, sender: str, body: Body) -> None:
        answered = self._awaited.get(body.sequence) if isinstance(body, Answer) else None
        if isinstance(body, Answer) and answered and not answered.done():
            answered.set_result(body)

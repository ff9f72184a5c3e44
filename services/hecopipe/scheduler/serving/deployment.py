"""One replica that generates. After a failure it is loaded again on the nodes that are left."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError, InputError, RetryableError
from hecopipe.core.tasks import gather_or_cancel
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.decoding import Adapter, Answer, Call, Decode, Forget
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.registry import Member, Registry
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.replicas.supervisor import MAX_FAILURES
from hecopipe.scheduler.replicas.weights import WeightDistributor
from hecopipe.scheduler.serving.slots import SlotPool
from hecopipe.schema.plan import Plan
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import ServedModel, Variant

_POLL_S = 0.1


class Interrupted(Exception):
    """The stages have lost a KV cache, which they do when the plan ends."""


def checked(answer: Answer) -> Answer:
    if answer.has_expired:
        raise Interrupted
    if answer.error:
        raise (InputError if answer.is_bad_input else HecopipeError)(answer.error)
    return answer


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
        self.is_ready, self.lacks_nodes, self.is_reload = asyncio.Event(), False, False
        self._exchange: Exchange | None = None
        self._awaited: dict[tuple[int, int], asyncio.Future[Answer]] = {}  # by sequence and index
        self.sequence_ids, self._failures = count(1), 0  # failures since the last answer
        limit, can_crop = served.cache_tokens, served.can_batch
        self.slots = SlotPool(limit, self.sequence_ids, self.free, can_crop=can_crop)
        self._sending: dict[int, asyncio.Task[object]] = {}  # adapters under this plan, by number

    @property
    def stages(self) -> int:
        return len(self.plan.segments) if self.plan else 1

    def send(self, request: Decode | Call | Adapter, stage: int = 0) -> asyncio.Future[Answer]:
        """Send a request to a loaded stage. If the plan ends first, its answer has expired."""
        assert self.plan and self._exchange
        key = request.sequence, request.index if isinstance(request, Decode) else 0
        answered = self._awaited[key] = asyncio.get_running_loop().create_future()
        answered.add_done_callback(partial(self._stop_awaiting, key))
        self._exchange.send(self.plan.nodes[stage], request)
        return answered

    def has(self, variant: Variant) -> bool:
        """Return whether the stages are loaded, and can run this variant."""
        task = self._sending.get(variant.number)
        is_sent = bool(task and task.done() and not (task.cancelled() or task.exception()))
        return self.is_ready.is_set() and (is_sent or not variant.adapter)

    async def provide(self, variant: Variant) -> None:
        """Wait until the loaded stages have a variant's adapter, or raise `Interrupted`."""
        if not (variant.adapter and self.is_ready.is_set()):
            return
        if variant.number not in self._sending:
            sending = (self._send_adapter(variant, stage) for stage in range(self.stages))
            self._sending[variant.number] = asyncio.create_task(gather_or_cancel(sending))
        await asyncio.wait([task := self._sending[variant.number]])
        if task.cancelled():
            raise Interrupted
        if error := task.exception():
            if self._sending.get(variant.number) is task:  # so that the next request tries again
                del self._sending[variant.number]
            raise error

    def free(self, sequence: int) -> None:
        """Tell the stages to drop a sequence's KV cache."""
        if self.plan and self._exchange:
            for node in self.plan.nodes:
                self._exchange.send(node, Forget(sequence))

    async def select(self) -> Sequence[Member]:
        wanted, began = self.served.spec.stages, time.monotonic()
        needed = 1 if self.plan else wanted or 1  # after a loss, any that are left will do
        while len(idle := self._registry.idle("stage")) < needed:
            if (self.plan or self.is_reload) and time.monotonic() - began > self._registry.grace_s:
                if idle:
                    break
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
            while self._sending:
                self._sending.popitem()[1].cancel()
            for answered in (each for each in self._awaited.values() if not each.done()):
                answered.set_result(Answer(0, has_expired=True))

    async def _load(self, group: ReplicaGroup[StageClient]) -> Plan:
        served, report = self.served, self._report
        report("measuring the nodes and links")
        self._planning.use(group.nodes, group.members)
        may_leave_out = bool(self.plan or len(group.members) != served.spec.stages)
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
        await gather_or_cancel(map(weights.open, plan.nodes))
        await gather_or_cancel(group.nodes[name].load(group.plan_id) for name in plan.nodes)
        return plan

    async def _send_adapter(self, variant: Variant, stage: int) -> None:
        assert variant.adapter and self.plan and self._exchange
        segment, exchange = self.plan.segments[stage], self._exchange
        file, path = await asyncio.to_thread(variant.adapter.of, segment)
        loaded = self.send(Adapter(next(self.sequence_ids), variant.number, file), stage)
        with suppress(RetryableError):  # the plan then ends, and with it this wait
            await exchange.send_file(segment.node, path, file)
        checked(await loaded)

    def _stop_awaiting(self, key: tuple[int, int], answered: asyncio.Future[Answer]) -> None:
        if self._awaited.get(key) is answered:
            del self._awaited[key]

    def _receive(self, sender: str, body: Body) -> None:
        answered = (
            self._awaited.get((body.sequence, body.index)) if isinstance(body, Answer) else None
        )
        if isinstance(body, Answer) and answered and not answered.done():
            self._failures = self._failures if body.error or body.has_expired else 0
            answered.set_result(body)

"""A model on its stages: one plan after another, for as long as it is wanted."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, NoReturn

from hecopipe.errors import HecopipeError, InputError, SetbackError
from hecopipe.files import FileStore
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.decoding import Answer, Call, Decode, Forget
from hecopipe.pipeline.messages import Failure
from hecopipe.plan import Plan, Segment
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.lease import Lease
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.scheduler.supply import Supply
from hecopipe.scheduler.tasks import Alarm, all_of, unless

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import Served

_MOST_SETBACKS = 5  # without an answer between them
_POLL_S = 0.1


class Interrupted(Exception):
    """The plan has ended, and with it the stages' caches."""


class Deployment:
    def __init__(
        self,
        served: Served,
        registry: Registry,
        endpoint: Endpoint,
        store: FileStore,
        say: Callable[[str], None],
    ) -> None:
        self.served, self._planning, self._say = served, served.planning(), say
        self._registry, self._endpoint, self._store = registry, endpoint, store
        self.plan: Plan | None = None
        self.is_ready, self.lacks_nodes = asyncio.Event(), False
        self._exchange: Exchange | None = None
        self._awaited: dict[int, asyncio.Future[Answer]] = {}
        self._sequences, self._setbacks = count(1), 0

    async def keep(self) -> NoReturn:
        while True:
            members = await self._muster()
            try:
                await self._serve_on(members)
            except SetbackError as error:
                self._setbacks += 1
                if self._setbacks >= _MOST_SETBACKS:
                    raise HecopipeError(
                        f"{error}, and so {_MOST_SETBACKS} times in a row"
                    ) from None
                self._say(f"{error}: loading the stages again")
                self._planning.doubt(error.node)
                await self._registry.call_roll(members)

    def new_sequence(self) -> int:
        return next(self._sequences)

    async def ask(self, question: Decode | Call, stage: int = 0) -> Answer:
        """It must be ready."""
        assert self.plan and self._exchange
        answered = self._awaited[question.sequence] = asyncio.get_running_loop().create_future()
        try:
            self._exchange.send(self.plan.nodes[stage], question)
            answer: Answer = await answered
        finally:
            del self._awaited[question.sequence]
        if answer.error:
            raise (InputError if answer.is_bad_input else HecopipeError)(answer.error)
        self._setbacks = 0
        return answer

    def forget(self, sequence: int) -> None:
        if self.plan and self._exchange:
            for node in self.plan.nodes:
                self._exchange.send(node, Forget(sequence))

    async def _muster(self) -> list[Member]:
        """Once it has been loaded, any that are left will do."""
        wanted, began = self.served.spec.stages, time.monotonic()
        least = 1 if self.plan else wanted or 1
        while len(idle := self._registry.idle("stage")) < least:
            if self.plan and time.monotonic() - began > self._registry.grace_s:
                raise HecopipeError("all nodes are lost")
            self._say(f"waiting for nodes: {len(idle)} of {least} are here")
            self.lacks_nodes = True
            await asyncio.sleep(_POLL_S)
        self.lacks_nodes = False
        idle.sort(key=lambda member: not (self.plan and member.name in self.plan.nodes))
        return idle[: wanted or self.served.model.blocks]

    async def _serve_on(self, members: list[Member]) -> None:
        lease, failure = Lease(members, self._registry, self._endpoint), Alarm()
        addresses = {name: node.address for name, node in lease.nodes.items()}

        def receive(sender: str, body: Body, release: Callable[[], None]) -> None:
            release()
            if isinstance(body, Failure):
                failure.ring(body.error(sender))
            elif isinstance(body, Answer):
                answered = self._awaited.get(body.sequence)
                if answered and not answered.done():
                    answered.set_result(body)

        route = self._endpoint, lease.epoch, addresses, self.served.spec.carrier
        exchange = Exchange(*route, self._store, None, receive, failure.ring)
        try:
            work = self._load_and_hold(lease, exchange)
            await unless(work, self._registry.watch(lease.members, self._say), failure.wait())
        finally:
            self.is_ready.clear()
            self._exchange = None
            for answered in (each for each in self._awaited.values() if not each.done()):
                answered.set_exception(Interrupted())
            exchange.close()
            await lease.end(lease.nodes)

    async def _load_and_hold(self, lease: Lease, exchange: Exchange) -> None:
        served, say, epoch, nodes = self.served, self._say, lease.epoch, lease.nodes
        say("measuring the nodes and links")
        self._planning.use(nodes, lease.members)
        may_leave_out = bool(self.plan or not served.spec.stages)
        plan = await self._planning.plan(self.plan, 0, may_leave_out=may_leave_out)
        lease.keep_only(plan.nodes)
        say("loading the stages")
        addresses = {name: nodes[name].address for name in plan.nodes}
        what = epoch, served.reference, served.model, served.spec, plan, addresses
        supply = Supply(*what, exchange, say, say, serves=True)

        async def provide(segment: Segment) -> None:
            if served.adapter is None:
                return await supply.open(nodes[segment.node])
            file, path = await asyncio.to_thread(served.adapter.of, segment)
            await supply.open(nodes[segment.node], adapter=file)
            return await exchange.send_file(segment.node, path, file)

        await all_of(map(provide, plan.segments))
        await all_of(nodes[name].load(epoch) for name in plan.nodes)
        self.plan, self._exchange = plan, exchange
        self.is_ready.set()
        await asyncio.Event().wait()

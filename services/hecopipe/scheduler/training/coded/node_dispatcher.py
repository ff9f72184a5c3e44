"""Dispatching to a worker of one node, which has its own data and works through its tasks."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from hecopipe.gradcode.messages import RequestEnd, Shard, WorkAck, WorkRequest, WorkResult
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.cluster.worker_client import WorkerClient
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.coded.dispatcher import DispatchContext, Dispatcher, RoundTrip
from hecopipe.schema.status import SCHEDULER, size
from hecopipe.storage.files import FileStore

if TYPE_CHECKING:
    from hecopipe.training.updates.parameter_server import WeightVersion


class NodeDispatcher(Dispatcher):
    def __init__(self, context: DispatchContext, group: ReplicaGroup[WorkerClient]) -> None:
        super().__init__(context)
        self._group, ((self._name, self._client),) = group, group.nodes.items()
        files = FileStore(context.job.folder / "received")
        group.connect(group.nodes, self._setup.spec.carrier, self._receive, files)
        self._exchange, self._link = group.exchange, group.exchange.connect(self._name)
        self._version: WeightVersion | None = None  # what the worker has, if that is known
        self._shards: set[Shard] = set()
        self._next: asyncio.Queue[tuple[WorkRequest, WeightVersion]] = asyncio.Queue(1)
        self._acked = asyncio.Event()
        self._end_sent: asyncio.Future[None] | None = None
        self._sent: dict[int, tuple[float, int]] = {}  # by request ID: when, and the update's bytes

    async def load(self) -> None:
        client, plan_id, setup = self._client, self._group.plan_id, self._setup
        workload = setup.workload
        missing = await client.open(plan_id, workload.reference, setup.spec, workload.dataset)
        paths = {file: workload.model_folder / file.name for file in missing}
        await client.send_model(self._exchange, paths, self._context.job.note)
        loaded = await client.load(plan_id)
        if loaded.checksum == setup.server.version.checksum:
            self._version = setup.server.version
        self.description = f"{size(loaded.weight_bytes)}, {loaded.compute} compute"

    async def hold(self, rank: int) -> None:
        shards = self._setup.shards
        assert shards is not None
        needed = [shard for shard in shards.of(rank) if shard not in self._shards]
        for file in (shard.file for shard in needed):
            await self._exchange.send_file(self._name, shards.folder / file.name, file)
        await self._client.hold(self._group.plan_id, needed)
        self._shards.update(needed)

    def assign(self, request: WorkRequest, version: WeightVersion) -> None:
        if self._next.full() and (unsent := self._next.get_nowait()[0]).round == request.round:
            request = replace(request, duties=unsent.duties + request.duties)
        self._next.put_nowait((request, version))

    def end_request(self, end: RequestEnd) -> None:
        if self._next.full():
            self._next.get_nowait()
        if self._end_sent is None or self._end_sent.done():  # so none pile up in an outage
            self._end_sent = self._exchange.send(self._name, end)

    def links(self) -> Links:
        up = {(name, each.link.peer): each.link for name, each in self.usage.items() if each.link}
        return {(SCHEDULER, self._name): self._link.stats()} | up if up else {}

    async def run(self) -> NoReturn:
        while True:
            request, version = await self._next.get()
            size = 0
            if version is not self._version:
                call = self._context.compute.call
                update = await call(partial(version.update_from, self._version))
                request, self._version = replace(request, update=update), version
                self._update_sizes.append(size := sum(map(len, update.pieces)))
            if request.round not in self._sent:
                self._sent = dict([*self._sent.items()][-1:])
                self._sent[request.round] = time.monotonic(), size
            self._acked.clear()
            self._link.set_channel_full(request.channel_is_full)
            self._exchange.send(self._name, request)
            await self._acked.wait()

    def _receive(self, sender: str, message: Body) -> None:
        if not isinstance(message, WorkAck | WorkResult):
            return
        # They come in any order.
        if message.usage.wire_bytes >= self.usage.get(sender, message.usage).wire_bytes:
            self.usage[sender] = message.usage
        if isinstance(message, WorkAck):
            self._acked.set()
        else:
            self._context.on_result(message, None if message.evaluates else self._trip_of(message))

    def _trip_of(self, result: WorkResult) -> RoundTrip | None:
        if result.round not in self._sent:
            return None
        sent_at, down_bytes = self._sent.pop(result.round)
        link_s = max(0.0, time.monotonic() - sent_at - result.held_s - self._link.empty_rtt_s)
        return RoundTrip(link_s, down_bytes, sum(map(len, result.pieces)), result.held_s)

"""A node's session as a data-parallel worker under gradient coding."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.gradcode.messages import (
    DatasetInfo,
    RequestEnd,
    Shard,
    WorkAck,
    WorkRequest,
    WorkResult,
    is_awaited,
)
from hecopipe.node.session import Assignment, NodeResources, Session
from hecopipe.rpc.envelope import Body
from hecopipe.schema.status import SCHEDULER

if TYPE_CHECKING:
    from hecopipe.training.coded.worker import Inbox, Worker  # noqa: F401 (a type argument)

log = logging.getLogger(__name__)

_END_ALL_REQUESTS = RequestEnd(2**32, 2**32)


class WorkerSession(Session["Worker"]):
    def __init__(self, assignment: Assignment, node: NodeResources, dataset: DatasetInfo) -> None:
        super().__init__(assignment, node)
        self._dataset = dataset
        self._inbox: Inbox = deque()
        self._shard_paths: set[Path] = set()
        self._first_wire_bytes = self.exchange.wire_bytes
        # Send one result at a time: on a slow link, queued ones would all arrive too late.
        self._is_sending = False
        self._in_flight: tuple[WorkRequest, asyncio.Future[None]] | None = None

    async def hold(self, shards: Sequence[Shard]) -> None:
        store = self._node.store
        self._shard_paths.update(store.path(shard.file) for shard in shards)
        for shard in shards:
            await self.exchange.files.wait(shard.file)

        def open_all() -> None:
            worker = self._loaded()
            for shard in shards:
                worker.hold(shard.partition, shard.is_held_out, store.path(shard.file))

        await self._node.compute.call(open_all)

    def advance(self) -> bool:
        if (worker := self._runner) is None or self._is_sending:
            return False
        worked = self._guarded(worker.advance)
        self._node.watchdog.has_trained |= worker.has_trained
        return bool(worked)

    def close(self) -> None:
        self._inbox.append((0.0, _END_ALL_REQUESTS))
        super().close()

    async def _load(self) -> str:
        folder = await self._model_folder()

        def load() -> str:
            from hecopipe.training.coded.worker import Worker

            learner = self._hardware.load_learner(folder, self._spec, self._dataset)
            rows, on_progress = self._dataset.rows, self._node.watchdog.tick
            self._runner = Worker(learner, self._spec, rows, self._inbox, self._send, on_progress)
            self.weight_bytes, self.checksum = learner.weight_bytes, self._runner.checksum()
            return self._hardware.precision(self._spec)

        self.exchange.connect(SCHEDULER)
        precision = await self._run_long(load)
        log.info("holding all of %s, as a worker", self._model.name)
        return precision

    def _drop_model(self) -> None:
        super()._drop_model()
        for path in self._shard_paths:
            path.unlink(missing_ok=True)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        release()  # the scheduler sends one work request at a time
        if isinstance(body, WorkRequest):
            self.exchange.connect(SCHEDULER).set_channel_full(body.channel_is_full)
        if isinstance(body, WorkRequest | RequestEnd):
            now = RequestEnd(body.round, body.step)
            if self._in_flight and not is_awaited(self._in_flight[0], now):
                self._in_flight[1].cancel()
            self._inbox.append((time.monotonic(), body))
            self._wake_compute()

    def _send(self, body: WorkAck | WorkResult, request: WorkRequest) -> None:
        self._is_sending = isinstance(body, WorkResult)
        self._loop.call_soon_threadsafe(self._send_on_loop, body, request)

    def _send_on_loop(self, body: WorkAck | WorkResult, request: WorkRequest) -> None:
        if self._ended:
            return
        usage = replace(
            body.usage,
            wire_bytes=self.exchange.wire_bytes - self._first_wire_bytes,
            link=self.exchange.connect(SCHEDULER).stats(),
        )
        delivered = self.exchange.send(SCHEDULER, replace(body, usage=usage))
        if isinstance(body, WorkResult):
            self._in_flight = request, delivered
            delivered.add_done_callback(self._on_delivered)

    def _on_delivered(self, _: asyncio.Future[None]) -> None:
        self._in_flight, self._is_sending = None, False
        self._wake_compute()

"""A node's session as a worker in a coded job."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError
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
    from hecopipe.training.coded.worker import Inbox, Worker

log = logging.getLogger(__name__)

_ALL_IS_OVER = RequestEnd(2**32, 2**32)


class WorkerSession(Session):
    def __init__(self, assignment: Assignment, node: NodeResources, dataset: DatasetInfo) -> None:
        super().__init__(assignment, node)
        self._dataset = dataset
        self._worker: Worker | None = None  # the compute thread's
        self._inbox: Inbox = deque()
        self._shard_paths: set[Path] = set()
        self._first_wire_bytes = self.exchange.wire_bytes
        # One reply at a time: on a slow link a queue of them would all arrive too late.
        self._is_replying = False
        self._reply: tuple[WorkRequest, asyncio.Future[None]] | None = None

    async def load(self) -> tuple[str, int]:
        """Returns the precision that it computes in, and its weights' checksum."""
        return await self._once(self._load)

    async def hold(self, shards: Sequence[Shard]) -> None:
        self._shard_paths.update(self._store.path(shard.file) for shard in shards)
        for shard in shards:
            await self.exchange.files.wait(shard.file)

        def open_all() -> None:
            if self._worker is None:
                raise HecopipeError("no model is loaded")
            for shard in shards:
                self._worker.hold(shard.partition, shard.is_held_out, self._store.path(shard.file))

        await self._compute.call(open_all)

    @property
    def has_trained(self) -> bool:
        worker = self._worker
        return worker is not None and worker.has_trained

    def advance(self) -> bool:
        if self._worker is None or self._is_replying:
            return False
        return bool(self._guarded(self._worker.advance))

    def close(self) -> None:
        self._inbox.append((0.0, _ALL_IS_OVER))
        super().close()

    async def _load(self) -> tuple[str, int]:
        folder = await self._model_folder()

        def load() -> tuple[str, int]:
            from hecopipe.training.coded.worker import Worker

            learner = self._hardware.load_learner(folder, self._spec, self._dataset)
            worker = self._worker = Worker(
                learner,
                self._spec,
                self._dataset.rows,
                self._inbox,
                self._send,
                self._watchdog.tick,
            )
            self.weight_bytes = worker.weight_bytes
            return self._hardware.precision(self._spec), worker.checksum()

        self.exchange.connect(SCHEDULER)
        loaded = await self._run_long(load)
        log.info("holding all of %s, as a worker", self._model.name)
        return loaded

    def _drop_model(self) -> None:
        self._worker = None
        for path in self._shard_paths:
            path.unlink(missing_ok=True)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        release()  # the scheduler sends one order at a time
        if isinstance(body, WorkRequest):
            self.exchange.connect(SCHEDULER).set_channel_full(body.channel_is_full)
        if isinstance(body, WorkRequest | RequestEnd):
            if self._reply and not is_awaited(self._reply[0], RequestEnd(body.round, body.step)):
                self._reply[1].cancel()
            self._inbox.append((time.monotonic(), body))
            self._wake_compute()

    def _send(self, body: WorkAck | WorkResult, answered: WorkRequest) -> None:
        self._is_replying = isinstance(body, WorkResult)
        self._loop.call_soon_threadsafe(self._send_on_loop, body, answered)

    def _send_on_loop(self, body: WorkAck | WorkResult, answered: WorkRequest) -> None:
        if self._ended:
            return
        usage = replace(
            body.usage,
            wire_bytes=self.exchange.wire_bytes - self._first_wire_bytes,
            link=self.exchange.connect(SCHEDULER).stats(),
        )
        delivered = self.exchange.send(SCHEDULER, replace(body, usage=usage))
        if isinstance(body, WorkResult):
            self._reply = answered, delivered
            delivered.add_done_callback(self._on_replied)

    def _on_replied(self, _: asyncio.Future[None]) -> None:
        self._reply, self._is_replying = None, False
        self._wake_compute()

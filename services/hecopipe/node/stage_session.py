"""A node's session as a pipeline stage for training."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hecopipe.core.errors import HecopipeError
from hecopipe.gradcode.messages import Cancellation, StageResult, StageTask, SyncTask
from hecopipe.node.queue_reporter import QueueReporter
from hecopipe.node.session import Assignment, NodeResources, Session
from hecopipe.pipeline.messages import (
    CheckpointSaved,
    RateAdvice,
    StageInput,
    StageOutput,
    StepReport,
    TensorMessage,
)
from hecopipe.pipeline.waiting import LinkWaitMeter
from hecopipe.rpc.envelope import Body
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef

if TYPE_CHECKING:
    from hecopipe.model.executor import StageExecutor
    from hecopipe.training.base_stage import BaseStage
    from hecopipe.training.snapshot import Snapshot

log = logging.getLogger(__name__)

_Input = StageInput | StageTask | SyncTask | Cancellation
_Output = StageOutput | StageResult | CheckpointSaved


class StageSession(Session["BaseStage"]):
    def __init__(
        self, assignment: Assignment, node: NodeResources, plan: Plan, parts: Sequence[FileRef]
    ) -> None:
        super().__init__(assignment, node)
        self._plan, self._parts, self.has_state = plan, parts, not assignment.spec.workers
        self._result: tuple[int, asyncio.Future[None]] | None = None  # a coded stage's latest
        self._reporter = QueueReporter(plan, self._name, self.exchange)
        self._reported_wire_bytes, self._waits = self.exchange.wire_bytes, LinkWaitMeter()

    async def find_files(self) -> list[FileRef]:
        return await super().find_files() if self._name in self._plan.nodes else []

    async def send_parts(self, peer: str, files: Sequence[FileRef], rate_mbit: float) -> None:
        """Send a checkpoint's files to `peer`, cancelling any earlier transfer to it."""
        key = f"parts {peer}/{files[0].name if files else ''}"
        for old in [k for k in self._tasks if k != key and k.startswith(f"parts {peer}/")]:
            self._tasks.pop(old).cancel()
        await self._once(key, lambda: self.exchange.send_parts(peer, files, rate_mbit))

    async def export(self) -> FileRef:
        return await self._once("export", self._export)

    def advance(self) -> bool:
        if (stage := self._runner) is None or self._is_link_full():
            return False
        worked = self._guarded(stage.advance)
        self._node.watchdog.has_trained |= stage.has_trained
        self._waits.on_advance(time.monotonic(), worked=bool(worked))
        return bool(worked)

    async def _load(self) -> str:
        folder = await self._model_folder()
        await self.exchange.parts.settle()

        def load() -> str:
            executor = self._hardware.load_stage(folder, self._plan, self._name, self._spec)
            make = self._worker_stage if self._spec.workers else self._own_stage
            self._runner, self.weight_bytes = make(executor), executor.weight_bytes
            return self._hardware.precision(self._spec)

        for peer in (SCHEDULER, *self._plan.neighbours_of(self._name)):
            self.exchange.connect(peer)
        precision = await self._run_long(load)
        if self._spec.adapts:
            self._tasks["reports"] = asyncio.create_task(self._reporter.run())
        log.info("holding %s of %s", self._plan.layers_of(self._name), self._model.name)
        return precision

    def _is_link_full(self) -> bool:
        """Local steps go on while their one change is on its way, however large it is."""
        return self.exchange.is_full(leave_out=SCHEDULER if self._spec.local_steps else "")

    def _own_stage(self, executor: StageExecutor) -> BaseStage:
        from hecopipe.training.snapshot import read_parts
        from hecopipe.training.stage import PipelineStage

        has_budget = bool(self._hardware.budget_bytes)
        stage = PipelineStage(
            executor,
            self._plan,
            self._name,
            **self._wiring(),
            save=self._save,
            has_budget=has_budget,
        )
        if self._parts:
            stage.restore(read_parts(self._node.checkpoint_store, self._parts))
        self.state_bytes = stage.state_bytes
        return stage

    def _worker_stage(self, executor: StageExecutor) -> BaseStage:
        from hecopipe.training.coded_stage import CodedStage
        from hecopipe.training.local_stage import LocalStage

        kind = LocalStage if self._spec.local_steps else CodedStage
        stage = kind(executor, self._plan, self._name, **self._wiring())
        self.checksum = stage.checksum()
        return stage

    def _wiring(self) -> dict[str, Any]:
        return {"send": self._send, "offload": self._offload, "settings": self._reporter.settings}

    async def _export(self) -> FileRef:
        path = self._folder / "trained.safetensors"

        def save() -> FileRef:
            from hecopipe.training.stage import PipelineStage

            if not isinstance(stage := self._loaded(), PipelineStage):
                raise HecopipeError("the scheduler has the trained weights of a coded replica")
            stage.save_trained(path)
            return FileRef.of(path)

        file = await self._run_long(save)
        await self.exchange.send_file(SCHEDULER, path, file)
        return file

    def _offload(self, task: Callable[[], Any]) -> Future[Any]:
        done = self._node.coding.submit(lambda: self._node.watchdog.run_long(task))
        done.add_done_callback(lambda _: self._wake_compute())
        return done

    def _save(self, snapshot: Snapshot) -> None:
        watchdog, store = self._node.watchdog, self._node.checkpoint_store

        def write() -> None:
            try:
                parts = watchdog.run_long(lambda: snapshot.write(store))
                self._send(SCHEDULER, CheckpointSaved(snapshot.checkpoint, parts))
            except Exception as error:
                self._loop.call_soon_threadsafe(self._fail, error)
            self._wake_compute()  # the optimizer may be waiting for the snapshot's tensors

        self._loop.call_soon_threadsafe(self._loop.run_in_executor, None, write)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        def accept() -> None:
            if isinstance(body, TensorMessage):
                self._waits.on_tensor(arrived_at, sender, body.sent_at, rtt_s)
            if (stage := self._runner) and isinstance(body, _Input):
                self._guarded(lambda: stage.accept(body))
            release()

        if isinstance(body, StageTask):
            self.exchange.connect(SCHEDULER).set_channel_full(body.channel_is_full)
        elif isinstance(body, Cancellation) and self._result and self._result[0] == body.round:
            self._result[1].cancel()
        if isinstance(body, RateAdvice):
            self._reporter.on_advice(body)
            release()
        else:
            arrived_at, rtt_s = time.monotonic(), self.exchange.connect(sender).empty_rtt_s
            self._node.compute.post(accept)

    def _send(self, peer: str, body: _Output) -> None:
        if isinstance(body, StepReport):
            body.link_wait_s = self._waits.take_waited_s()
        elif isinstance(body, TensorMessage):
            body = replace(body, sent_at=time.monotonic())
        self._loop.call_soon_threadsafe(self._send_on_loop, peer, body)

    def _send_on_loop(self, peer: str, body: _Output) -> None:
        if self._ended:
            return
        if isinstance(body, StepReport):
            body.wire_bytes = self.exchange.wire_bytes - self._reported_wire_bytes
            self._reported_wire_bytes += body.wire_bytes
            # A plain pipeline sends the scheduler no tensors.
            left_out = None if self._spec.workers else SCHEDULER
            body.links = tuple(each for each in self.exchange.stats() if each.peer != left_out)
        delivered = self.exchange.send(peer, body)
        if isinstance(body, StageResult):
            self._result = body.round, delivered
        if isinstance(body, TensorMessage) and self._spec.adapts:
            self._reporter.on_sent(body, delivered)
        if self._is_link_full():
            # The compute thread pauses while a link is full.
            delivered.add_done_callback(lambda _: self._wake_compute())

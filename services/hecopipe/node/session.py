"""A node's part in one plan epoch: the bridge between its links and its compute thread."""

from __future__ import annotations

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hecopipe.errors import HecopipeError, describe
from hecopipe.files import FileRef, FileStore, link_folder
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.model_files import ModelRef
from hecopipe.node.pulse import Pulser
from hecopipe.pipeline.messages import (
    SCHEDULER,
    Advice,
    Failure,
    Report,
    StageInput,
    StageOutput,
    Tensor,
)
from hecopipe.plan import Plan
from hecopipe.rpc.address import Address
from hecopipe.rpc.envelope import Body
from hecopipe.spec import TrainSpec
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware
    from hecopipe.training.stage import Stage

log = logging.getLogger(__name__)
T = TypeVar("T")

_WRITE_TIMEOUT_S = 120.0


@dataclass(frozen=True)
class Assignment:
    epoch: int
    model: ModelRef
    spec: TrainSpec
    plan: Plan
    addresses: Mapping[str, Address]
    handed_over: tuple[FileRef, ...] = ()


class Session:
    def __init__(
        self,
        assignment: Assignment,
        endpoint: Endpoint,
        compute: ComputeThread,
        hardware: Hardware,
        store: FileStore,
        state: Path,
    ) -> None:
        self.epoch, self._job, self._name = assignment.epoch, assignment, endpoint.name
        self._compute, self._hardware, self._store = compute, hardware, store
        self._loop = asyncio.get_running_loop()
        self._folder = Path(tempfile.mkdtemp(prefix="epoch-", dir=state))
        self.exchange = Exchange(
            endpoint,
            assignment.epoch,
            assignment.addresses,
            assignment.spec.carrier,
            store,
            self._receive,
            self._fail,
        )
        self._pulser = Pulser(assignment.plan, self._name, self.exchange)
        self._reported_wire_bytes = self.exchange.wire_bytes
        self.weight_bytes, self.failure = 0, ""
        self._stage: Stage | None = None  # the compute thread's
        self._found: dict[str, Path] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._ended = False

    async def find_files(self) -> list[FileRef]:
        """The model's files that are not to be had here."""
        return await self._once(self._find_files)

    async def load(self) -> str:
        """Returns the precision that the stage computes in."""
        return await self._once(self._load)

    async def hand_over(self, next_plan: Plan) -> dict[str, FileRef]:
        """By the node that has it now, a file of what it needs from this one."""

        async def _hand_over() -> dict[str, FileRef]:
            files = {heir: await self._bequeath(heir, next_plan) for heir in next_plan.nodes}
            return {heir: file for heir, file in files.items() if file}

        return await self._once(_hand_over)

    async def export(self) -> FileRef:
        return await self._once(self._export)

    def advance(self) -> bool:
        """On the compute thread: do one piece of work, if there is any and the links have room."""
        if self._stage is None or self.exchange.is_full:
            return False
        return bool(self._guarded(self._stage.advance))

    def close(self) -> None:
        self._ended = True
        for task in self._tasks.values():
            task.cancel()
        self.exchange.close()
        self._compute.post(self._unload)

    async def _once(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The scheduler calls again when a connection breaks; the work goes on and is shared."""
        if work.__name__ not in self._tasks:
            self._tasks[work.__name__] = asyncio.create_task(work())
        result: T = await asyncio.shield(self._tasks[work.__name__])
        return result

    async def _find_files(self) -> list[FileRef]:
        await self._compute.call(self._search)
        return [file for file in self._job.model.files if file.name not in self._found]

    def _search(self) -> None:
        from hecopipe.model import hub

        model = self._job.model
        folders: list[Path] = []
        if model.revision and not all(map(self._store.find, model.files)):
            try:
                folders.append(hub.download(model.name, model.revision, weights=True))
            except HecopipeError as error:
                log.info("%s; the scheduler will send it", error)
        paths = {file.name: self._store.find(file, *folders) for file in model.files}
        self._found = {name: path for name, path in paths.items() if path}

    async def _load(self) -> str:
        job = self._job
        for file in await self.find_files():
            self._found[file.name] = await self.exchange.files.wait(file)
        folder = link_folder(self._folder / "model", self._found)

        inherited = [self._store.path(file) for file in job.handed_over]
        give_up_at = self._loop.time() + _WRITE_TIMEOUT_S
        while not all(path.exists() for path in inherited):  # delivered, and not yet written
            if self._loop.time() > give_up_at:
                raise HecopipeError("the weights handed over were not written: is the disk full?")
            await asyncio.sleep(0.05)

        def load() -> str:
            stage = self._hardware.load(
                folder, job.plan, self._name, job.spec, self._send, self._pulser.bits
            )
            if inherited:
                stage.restore(inherited)
            for path in inherited:
                path.unlink()
            self._stage, self.weight_bytes = stage, stage.weight_bytes
            return self._hardware.precision(job.spec)

        for peer in (SCHEDULER, *job.plan.neighbours_of(self._name)):
            self.exchange.connect(peer)
        precision = await self._compute.call(load)
        if job.spec.adapts:
            self._tasks["pulse"] = asyncio.create_task(self._pulser.run())
        log.info("holding %s of %s", job.plan.layers_of(self._name), job.model.name)
        return precision

    async def _export(self) -> FileRef:
        path = self._folder / "trained.safetensors"

        def save() -> FileRef:
            self._loaded().save_trained(path)
            return FileRef.of(path)

        file = await self._compute.call(save)
        await self.exchange.send_file(SCHEDULER, path, file)
        return file

    async def _bequeath(self, heir: str, next_plan: Plan) -> FileRef | None:
        path = self._folder / "handed-over.safetensors"

        def save() -> FileRef | None:
            return FileRef.of(path) if self._loaded().save_for(heir, next_plan, path) else None

        file = await self._compute.call(save)
        if file and heir == self._name:
            self._store.adopt(file, path)
        elif file:
            await self.exchange.send_file(heir, path, file)
        return file

    def _loaded(self) -> Stage:
        if self._stage is None:
            raise HecopipeError("no stage is loaded")
        return self._stage

    def _unload(self) -> None:
        self._stage = None
        self._hardware.free_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        def accept() -> None:
            stage = self._stage
            if stage is not None and isinstance(body, StageInput):
                self._guarded(lambda: stage.accept(body))
            release()

        if isinstance(body, Advice):
            self._pulser.take(body)
            release()
        else:
            self._compute.post(accept)

    def _send(self, peer: str, body: StageOutput) -> None:
        self._loop.call_soon_threadsafe(self._send_on_loop, peer, body)

    def _send_on_loop(self, peer: str, body: StageOutput) -> None:
        if self._ended:
            return
        if isinstance(body, Report):
            body.wire_bytes = self.exchange.wire_bytes - self._reported_wire_bytes
            self._reported_wire_bytes += body.wire_bytes
            body.links = tuple(each for each in self.exchange.stats() if each.peer != SCHEDULER)
        delivered = self.exchange.send(peer, body)
        if isinstance(body, Tensor) and self._job.spec.adapts:
            self._pulser.time(body, delivered)
        if self.exchange.is_full:
            # The compute thread pauses now, and has to look again.
            delivered.add_done_callback(lambda _: self._compute.post(lambda: None))

    def _guarded(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:
            self._stage = None
            self._loop.call_soon_threadsafe(self._fail, error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not self._ended:
            self._ended, self.failure = True, describe(error)
            log.error(
                "%s", describe(error), exc_info=not isinstance(error, HecopipeError) and error
            )
            self.exchange.send(SCHEDULER, Failure(self.failure))

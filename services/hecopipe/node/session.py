"""The base of a node's sessions, which connect its links to its compute thread."""

from __future__ import annotations

import asyncio
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import HecopipeError, RetryableError, describe, is_out_of_memory
from hecopipe.core.threads import ComputeThread
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.node.watchdog import ComputeWatchdog
from hecopipe.pipeline.messages import Failure
from hecopipe.rpc.address import Address
from hecopipe.rpc.envelope import Body
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef, FileStore, link_folder
from hecopipe.storage.model_files import ModelRef, check_index, usable
from hecopipe.storage.weight_files import write_index

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware

log = logging.getLogger(__name__)
T = TypeVar("T")
Runner = TypeVar("Runner")


class NodeResources(Protocol):
    """The parts of a node that a session uses, and that outlive it."""

    endpoint: Endpoint
    compute: ComputeThread
    coding: ComputeThread
    store: FileStore
    checkpoint_store: CheckpointStore
    watchdog: ComputeWatchdog

    @property
    def hardware(self) -> Hardware: ...


@dataclass(frozen=True)
class Assignment:
    """What the scheduler's Open call gives every kind of session."""

    plan_id: int
    model: ModelRef
    spec: TrainSpec
    addresses: Mapping[str, Address]


class Session(ABC, Generic[Runner]):
    """A node's part in one plan. Its `Runner` holds the model, and runs on the compute thread."""

    def __init__(self, assignment: Assignment, node: NodeResources) -> None:
        self._node, self._hardware, self._name = node, node.hardware, node.endpoint.name
        self.plan_id, self._spec = assignment.plan_id, assignment.spec
        self._model = replace(assignment.model, files=tuple(usable(assignment.model.files)))
        self._runner: Runner | None = None
        self._loop = asyncio.get_running_loop()
        self._folder = Path(tempfile.mkdtemp(prefix="plan-"))
        self.exchange = Exchange(
            node.endpoint,
            assignment.plan_id,
            assignment.addresses,
            assignment.spec.carrier,
            node.store,
            node.checkpoint_store,
            self._receive,
            self._fail,
        )
        self.weight_bytes, self.state_bytes, self.failure = 0, 0, Failure("")
        self.checksum = 0  # of the trainable weights as loaded, where the scheduler updates them
        self._found: dict[str, Path] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._ended = self._has_layers = False
        self.different_copy = ""
        self.has_state = False  # whether the job would lose steps with this node

    async def find_files(self) -> list[FileRef]:
        """Look for the model's files on this node, and return those that are missing."""
        return await self._once("search", lambda: self._node.compute.call(self._search))

    async def take_layers(self, layers: Sequence[FileRef]) -> list[FileRef]:
        """Use per-layer files in place of the model's weights, and return the missing files."""
        await self.find_files()
        settings = (file for file in self._model.files if file.name == "config.json")
        own = (file for file in usable(layers) if file.name.endswith(".safetensors"))
        self._model, self._has_layers = replace(self._model, files=(*settings, *own)), True
        return await self._node.compute.call(self._search)

    async def load(self) -> str:
        """Load the model, and return the precision that it computes in."""
        return await self._once("load", self._load)

    @abstractmethod
    def advance(self) -> bool:
        """Do one piece of work on the compute thread. Return False if none can be done now."""

    def close(self) -> None:
        self._ended = True
        for task in self._tasks.values():
            task.cancel()
        self.exchange.close()
        self._node.compute.post(self._unload)

    @abstractmethod
    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None: ...

    @abstractmethod
    async def _load(self) -> str: ...

    def _loaded(self) -> Runner:
        if self._runner is None:
            raise HecopipeError("no model is loaded: this node's log says whether it failed")
        return self._runner

    def _drop_model(self) -> None:
        self._runner = None

    async def _once(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` once per `key`, so that a retried RPC awaits the first call's result."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
        result: T = await asyncio.shield(self._tasks[key])
        return result

    def _search(self) -> list[FileRef]:
        """Search local disks only: a download would move the whole model, not just these layers."""
        from hecopipe.model import hub

        model = self._model
        folders = hub.cached(model.name, model.revision) if model.revision else []
        paths = {file.name: self._node.store.find(file, *folders) for file in model.files}
        self._found = {name: path for name, path in paths.items() if path}
        if self._missing() and (different := self._node.store.different_copy(model.files)):
            log.warning("%s differs from this model's file, and is not used", different)
            self.different_copy = different
        return self._missing()

    def _missing(self) -> list[FileRef]:
        return [file for file in self._model.files if file.name not in self._found]

    async def _model_folder(self) -> Path:
        """Wait until all of the model's files have arrived, and return a folder of them."""
        await self.find_files()
        for file in self._missing():
            self._found[file.name] = await self.exchange.files.wait(file)
        folder = link_folder(self._folder / "model", self._found)
        if self._has_layers:
            write_index(folder)
        check_index(folder)
        return folder

    async def _run_long(self, work: Callable[[], T]) -> T:
        return await self._node.compute.call(lambda: self._node.watchdog.run_long(work))

    def _wake_compute(self) -> None:
        self._node.compute.post(lambda: None)

    def _unload(self) -> None:
        self._drop_model()
        self._hardware.free_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _guarded(self, work: Callable[[], T]) -> T | None:
        """Run `work` under the watchdog. If it raises, fail the session and return None."""
        try:
            with self._node.watchdog.operation():
                return work()
        except Exception as error:
            self._drop_model()
            self._loop.call_soon_threadsafe(self._fail, error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not self._ended:
            self._ended = True
            self.failure = Failure(describe(error), isinstance(error, RetryableError))
            level = logging.WARNING if self.failure.is_setback else logging.ERROR
            is_bug = not (isinstance(error, HecopipeError) or is_out_of_memory(error))
            log.log(level, "%s", self.failure.reason, exc_info=is_bug and error)
            self.exchange.send(SCHEDULER, self.failure)

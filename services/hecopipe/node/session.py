"""A node's part in one epoch of a job: the bridge between its links and its compute thread."""

from __future__ import annotations

import asyncio
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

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


@dataclass(frozen=True)
class NodeResources:
    """What a node lends its session."""

    endpoint: Endpoint
    compute: ComputeThread
    hardware: Hardware
    store: FileStore
    checkpoint_store: CheckpointStore
    watchdog: ComputeWatchdog


@dataclass(frozen=True)
class Assignment:
    plan_id: int
    model: ModelRef
    spec: TrainSpec
    addresses: Mapping[str, Address]


class Session(ABC):
    def __init__(self, assignment: Assignment, node: NodeResources) -> None:
        self.plan_id, self._spec = assignment.plan_id, assignment.spec
        self._model = replace(assignment.model, files=tuple(usable(assignment.model.files)))
        self._name, self._store, self._checkpoint_store = (
            node.endpoint.name,
            node.store,
            node.checkpoint_store,
        )
        self._watchdog = node.watchdog
        self._compute, self._hardware = node.compute, node.hardware
        self._loop = asyncio.get_running_loop()
        self._folder = Path(tempfile.mkdtemp(prefix="epoch-"))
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
        self.weight_bytes, self.failure = 0, Failure("")
        self._found: dict[str, Path] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._ended = self._has_layers = False
        self.different_copy = ""

    async def find_files(self) -> list[FileRef]:
        """The model's files that are not to be had here."""
        return await self._once(self._find_files)

    async def take_layers(self, layers: Sequence[FileRef]) -> list[FileRef]:
        """In place of the model's weights. Returns what is still missing."""
        await self.find_files()
        settings = (file for file in self._model.files if file.name == "config.json")
        own = (file for file in usable(layers) if file.name.endswith(".safetensors"))
        self._model, self._has_layers = replace(self._model, files=(*settings, *own)), True
        await self._compute.call(self._search)
        return self._missing()

    @property
    @abstractmethod
    def has_trained(self) -> bool: ...

    @abstractmethod
    def advance(self) -> bool:
        """On the compute thread: do one piece of work, if there is any and the links have room."""

    def close(self) -> None:
        self._ended = True
        for task in self._tasks.values():
            task.cancel()
        self.exchange.close()
        self._compute.post(self._unload)

    @abstractmethod
    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None: ...

    @abstractmethod
    def _drop_model(self) -> None:
        """On the compute thread."""

    async def _once(self, work: Callable[[], Coroutine[Any, Any, T]], key: str = "") -> T:
        """The scheduler calls again when a connection breaks; the work goes on and is shared."""
        key = key or work.__name__
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
        result: T = await asyncio.shield(self._tasks[key])
        return result

    async def _find_files(self) -> list[FileRef]:
        await self._compute.call(self._search)
        return self._missing()

    def _search(self) -> None:
        """It downloads nothing: the whole model would cross the same Wi-Fi as its own layers."""
        from hecopipe.model import hub

        model = self._model
        folders = hub.cached(model.name, model.revision) if model.revision else []
        paths = {file.name: self._store.find(file, *folders) for file in model.files}
        self._found = {name: path for name, path in paths.items() if path}
        if self._missing() and (different := self._store.different_copy(model.files)):
            log.warning("%s is not this model's, and is not used", different)
            self.different_copy = different

    def _missing(self) -> list[FileRef]:
        return [file for file in self._model.files if file.name not in self._found]

    async def _model_folder(self) -> Path:
        """Once all its files are here."""
        await self.find_files()
        for file in self._missing():
            self._found[file.name] = await self.exchange.files.wait(file)
        folder = link_folder(self._folder / "model", self._found)
        if self._has_layers:
            write_index(folder)
        check_index(folder)
        return folder

    async def _run_long(self, work: Callable[[], T]) -> T:
        return await self._compute.call(lambda: self._watchdog.run_long(work))

    def _wake_compute(self) -> None:
        self._compute.post(lambda: None)

    def _unload(self) -> None:
        self._drop_model()
        self._hardware.free_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _guarded(self, work: Callable[[], T]) -> T | None:
        try:
            with self._watchdog.operation():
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

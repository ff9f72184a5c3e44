"""A node's part in one epoch of a job: the bridge between its links and its compute thread."""

from __future__ import annotations

import asyncio
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hecopipe.checkpoint.vault import Vault
from hecopipe.errors import HecopipeError, SetbackError, describe, is_out_of_memory
from hecopipe.files import FileRef, FileStore, link_folder
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.model_files import ModelRef, check_index, usable
from hecopipe.node.vigil import Vigil
from hecopipe.pipeline.messages import Failure
from hecopipe.rpc.address import Address
from hecopipe.rpc.envelope import Body
from hecopipe.spec import TrainSpec
from hecopipe.status import SCHEDULER
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Facilities:
    """What a node lends its session."""

    endpoint: Endpoint
    compute: ComputeThread
    hardware: Hardware
    store: FileStore
    vault: Vault
    vigil: Vigil


@dataclass(frozen=True)
class Assignment:
    epoch: int
    model: ModelRef
    spec: TrainSpec
    addresses: Mapping[str, Address]


class Session(ABC):
    def __init__(self, assignment: Assignment, node: Facilities) -> None:
        self.epoch, self._spec = assignment.epoch, assignment.spec
        self._model = replace(assignment.model, files=tuple(usable(assignment.model.files)))
        self._name, self._store, self._vault = node.endpoint.name, node.store, node.vault
        self._vigil = node.vigil
        self._compute, self._hardware = node.compute, node.hardware
        self._loop = asyncio.get_running_loop()
        self._folder = Path(tempfile.mkdtemp(prefix="epoch-"))
        self.exchange = Exchange(
            node.endpoint,
            assignment.epoch,
            assignment.addresses,
            assignment.spec.carrier,
            node.store,
            node.vault,
            self._receive,
            self._fail,
        )
        self.weight_bytes, self.failure = 0, Failure("")
        self._found: dict[str, Path] = {}
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._ended = False

    async def find_files(self) -> list[FileRef]:
        """The model's files that are not to be had here."""
        return await self._once(self._find_files)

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
        return [file for file in self._model.files if file.name not in self._found]

    def _search(self) -> None:
        from hecopipe.model import hub

        model = self._model
        folders: list[Path] = []
        if model.revision and not all(map(self._store.find, model.files)):
            try:
                folders.append(hub.download(model.name, model.revision, weights=True))
            except HecopipeError as error:
                log.info("%s; the scheduler will send it", error)
        paths = {file.name: self._store.find(file, *folders) for file in model.files}
        self._found = {name: path for name, path in paths.items() if path}

    async def _model_folder(self) -> Path:
        """Once all its files are here."""
        for file in await self.find_files():
            self._found[file.name] = await self.exchange.files.wait(file)
        check_index(folder := link_folder(self._folder / "model", self._found))
        return folder

    async def _chore(self, work: Callable[[], T]) -> T:
        return await self._compute.call(lambda: self._vigil.chore(work))

    def _wake_compute(self) -> None:
        self._compute.post(lambda: None)

    def _unload(self) -> None:
        self._drop_model()
        self._hardware.free_memory()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _guarded(self, work: Callable[[], T]) -> T | None:
        try:
            with self._vigil.operation():
                return work()
        except Exception as error:
            self._drop_model()
            self._loop.call_soon_threadsafe(self._fail, error)
            return None

    def _fail(self, error: BaseException) -> None:
        if not self._ended:
            self._ended = True
            self.failure = Failure(describe(error), isinstance(error, SetbackError))
            level = logging.WARNING if self.failure.is_setback else logging.ERROR
            is_bug = not (isinstance(error, HecopipeError) or is_out_of_memory(error))
            log.log(level, "%s", self.failure.reason, exc_info=is_bug and error)
            self.exchange.send(SCHEDULER, self.failure)

"""A node: its parts, and the one session that has them."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from hecopipe import machine
from hecopipe.checkpoint.manifest import Manifest
from hecopipe.checkpoint.vault import Vault
from hecopipe.errors import HecopipeError, SetbackError, describe
from hecopipe.files import FileStore
from hecopipe.link import endpoint
from hecopipe.node.heartbeat import Heartbeat
from hecopipe.node.node_service import NodeService
from hecopipe.node.session import Assignment, Facilities, Session
from hecopipe.node.stage_service import StageService
from hecopipe.node.stage_session import StageSession
from hecopipe.node.vigil import Vigil
from hecopipe.node.worker_service import WorkerService
from hecopipe.rpc.address import Address, Trust
from hecopipe.rpc.server import Server
from hecopipe.status import SCHEDULER, NodeInfo, check_node_name
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Session)

_WIND_DOWN_S = 300.0
# A scheduler counts up from a random number, so one that is far lower is another scheduler's.
_EPOCHS_OF_A_SCHEDULER = 1 << 20


@dataclass(frozen=True)
class NodeSettings:
    scheduler: Address
    listen: Address
    state: Path
    name: str | None = None
    advertise: Address | None = None
    role: str = ""
    device: str = "auto"
    threads: int | None = None
    model_dirs: tuple[Path, ...] = ()
    trust: Trust = Trust()  # noqa: RUF009 (it is frozen)
    routes: Mapping[str, Address] | None = None
    health_listen: Address | None = None
    budget_bytes: int = 0


class Node:
    def __init__(self, settings: NodeSettings) -> None:
        self.settings = settings
        self._server = Server(settings.listen, settings.health_listen)
        self.name = check_node_name(
            settings.name or f"{socket.gethostname()}-{self._server.address.port}"
        )
        self.endpoint = endpoint.Endpoint(self.name, self._server, settings.routes)
        self._store = FileStore(settings.state / "files", settings.model_dirs)
        self.vault, self.vigil = Vault(settings.state), Vigil()
        self._newest_epoch, self._is_leaving = 0, False
        ends = settings.scheduler, settings.advertise, self._server, self.endpoint
        self._heartbeat = Heartbeat(*ends, self._info, self._on_answer)
        self._tidying: asyncio.Future[None] | None = None
        self._incarnation = secrets.randbits(53)
        self._progress = 0
        self._hardware: Hardware | None = None
        self._session: Session | None = None
        self.compute = ComputeThread(self._advance)
        self._services = [endpoint.SERVICE, NodeService(self, self._server).NAME]
        stage_service = StageService(self, self._server)  # a worker is measured through it too
        if settings.role != "worker":
            self._services.append(stage_service.NAME)
        if settings.role != "stage":
            self._services.append(WorkerService(self, self._server).NAME)

    async def run(self, on_listening: Callable[[Address], None]) -> None:
        """Serve until cancelled."""
        await self._server.start(self._services)
        on_listening(self._server.address)
        working, failure = map(asyncio.ensure_future, (self._work(), self.compute.failure()))
        try:
            await asyncio.wait([working, failure], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            working.cancel()
            await self._server.fail(await failure)
        finally:
            working.cancel()
            failure.cancel()
            self.leave()
            await self._server.stop()

    async def _work(self) -> NoReturn:
        self._hardware = await self.compute.call(self._start_hardware)
        await self._heartbeat.run()

    async def wind_down(self) -> None:
        """A stage lets its job save a checkpoint first."""
        self._is_leaving = True
        if isinstance(self._session, StageSession):
            log.info("leaving once the job has saved; a second signal does not wait for that")
        give_up_at = time.monotonic() + _WIND_DOWN_S
        while isinstance(self._session, StageSession) and time.monotonic() < give_up_at:
            if not self._heartbeat.is_registered:
                return
            await asyncio.sleep(0.05)

    @property
    def hardware(self) -> Hardware:
        if self._hardware is None:
            raise SetbackError("the node is still starting")
        return self._hardware

    def address_of(self, peer: str, text: str) -> Address:
        return self.settings.scheduler if peer == SCHEDULER else self.settings.trust.parse(text)

    def join(self, assignment: Assignment, begin: Callable[[Facilities], Session]) -> Session:
        epoch = assignment.epoch
        if 0 < self._newest_epoch - epoch < _EPOCHS_OF_A_SCHEDULER:
            raise SetbackError(f"epoch {epoch} is over")
        if self._session is None or self._session.epoch != epoch:
            self.leave()
            self._newest_epoch = epoch
            self.vigil.take_on((assignment.model, assignment.spec))
            parts = self.endpoint, self.compute, self.hardware, self._store, self.vault, self.vigil
            self._session = begin(Facilities(*parts))
        return self._session

    def session(self, epoch: int, kind: type[S]) -> S:
        if not isinstance(self._session, kind) or self._session.epoch != epoch:
            raise SetbackError(f"epoch {epoch} is not open on this node")
        return self._session

    def leave(self, epoch: int | None = None) -> None:
        if self._session is not None and epoch in (None, self._session.epoch):
            self._session.close()
            self._session = None

    def _start_hardware(self) -> Hardware:
        from hecopipe.node.hardware import Hardware

        return Hardware(self.settings.device, self.settings.threads, self.settings.budget_bytes)

    def _advance(self) -> bool:
        session = self._session
        worked = session is not None and session.advance()
        self._progress += worked
        self.vigil.has_trained |= session is not None and session.has_trained
        return worked

    def _on_answer(
        self, info: NodeInfo, epoch: int, discard: set[str], manifests: list[bytes]
    ) -> None:
        if epoch != info.epoch:
            self.leave(info.epoch)
        needless = discard.intersection(info.checkpoints)
        if (needless or manifests) and (self._tidying is None or self._tidying.done()):
            self._tidying = asyncio.ensure_future(
                asyncio.to_thread(self._tidy, manifests, needless)
            )

    def _tidy(self, manifests: list[bytes], needless: set[str]) -> None:
        """Manifests first, so that the newer checkpoints can be found before the older ones go."""
        try:
            for manifest in map(Manifest.unpacked, manifests):
                if self.vault.folder(manifest.name).is_dir():
                    self.vault.write_manifest(manifest)
        except (OSError, HecopipeError) as error:  # on a full disk, deleting is what helps
            log.warning("a checkpoint's manifest is not kept here: %s", describe(error))
        if needless:
            self.vault.discard(needless)

    def _info(self, address: Address) -> NodeInfo:
        session = self._session
        return NodeInfo(
            name=self.name,
            address=str(address),
            incarnation=self._incarnation,
            device=self.hardware.device.type,
            threads=self.hardware.threads,
            epoch=session.epoch if session else 0,
            progress=self._progress,
            weight_bytes=session.weight_bytes if session else 0,
            links=session.exchange.stats() if session else (),
            machine=machine.identity(),
            cores=machine.cores(),
            role=self.settings.role,
            failure=session.failure.reason if session else "",
            failure_is_setback=session is not None and session.failure.is_setback,
            busy_s=self.vigil.busy_s,
            longest_s=self.vigil.longest_s,
            chore_s=self.vigil.chore_s,
            is_leaving=self._is_leaving,
            checkpoints=tuple(self.vault.names()),
            committed=tuple(self.vault.committed()),
            versions=machine.versions(),
            budget_bytes=self.settings.budget_bytes,
            advice=self.hardware.advice,
        )

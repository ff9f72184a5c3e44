"""A node: its parts, its registration with the scheduler, and its health."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc

from hecopipe import machine
from hecopipe.checkpoint.vault import Vault
from hecopipe.errors import HecopipeError, SetbackError, describe
from hecopipe.files import FileStore
from hecopipe.link import endpoint
from hecopipe.node.node_service import NodeService
from hecopipe.node.session import Assignment, Facilities, Session
from hecopipe.node.stage_service import StageService
from hecopipe.node.stage_session import StageSession
from hecopipe.node.vigil import Vigil
from hecopipe.node.worker_service import WorkerService
from hecopipe.rpc.address import Address, Trust
from hecopipe.rpc.channel import hints_at_certs, open_channel
from hecopipe.rpc.convert import to_fields
from hecopipe.rpc.errors import error_from_status
from hecopipe.rpc.server import Server
from hecopipe.rpc.udp_port import Where, resolve
from hecopipe.status import SCHEDULER, NodeInfo, check_node_name
from hecopipe.threads import ComputeThread
from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc

if TYPE_CHECKING:
    from hecopipe.node.hardware import Hardware

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Session)

_HEARTBEAT_S = 1.0
_HEARTBEAT_TIMEOUT_S = 4.0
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
        self._newest_epoch, self._is_leaving, self._is_stuck = 0, False, False
        self._is_registered: bool | None = None  # until the first try
        self._discarding: asyncio.Future[None] | None = None
        self._incarnation = secrets.randbits(53)
        self._scheduler_socket: tuple[socket.AddressFamily, Where] | None = None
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
        try:
            on_listening(self._server.address)
            self._hardware = await self.compute.call(self._start_hardware)
            await self._keep_registered()
        finally:
            self.leave()
            await self._server.stop()

    async def wind_down(self) -> None:
        """A stage lets its job save a checkpoint first."""
        self._is_leaving = True
        if isinstance(self._session, StageSession):
            log.info("leaving once the job has saved; a second signal does not wait for that")
        give_up_at = time.monotonic() + _WIND_DOWN_S
        while isinstance(self._session, StageSession) and time.monotonic() < give_up_at:
            if not self._is_registered:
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

    async def _keep_registered(self) -> None:
        scheduler = self.settings.scheduler
        while True:
            # A new connection after each failure: the old one may be backing off for long.
            async with open_channel(self.endpoint.route(SCHEDULER, scheduler)) as channel:
                stub = scheduler_pb2_grpc.SchedulerStub(channel)
                while not (problem := await self._beat(stub)):
                    if not self._is_registered:
                        log.info("registered as %s with the scheduler at %s", self.name, scheduler)
                    self._is_registered = True
                    await self._server.set_health(ready=not self._is_stuck, live=not self._is_stuck)
                    await asyncio.sleep(_HEARTBEAT_S)
            if self._is_registered is not False:
                log.warning("no scheduler answers at %s (%s); waiting for it", scheduler, problem)
            self._is_registered = False
            await self._server.set_health(ready=False, live=not self._is_stuck)
            await asyncio.sleep(_HEARTBEAT_S / 4)

    async def _beat(self, stub: scheduler_pb2_grpc.SchedulerStub) -> str | None:
        """What went wrong, if it is worth another try."""
        if not self.compute.is_alive:  # as after a CUDA error, which only a new process cures
            raise HecopipeError("the compute thread has ended: start the node again")
        try:
            info = await self._info()
            request = scheduler_pb2.HeartbeatRequest(node=to_fields(info))
            response = await stub.Heartbeat(request, timeout=_HEARTBEAT_TIMEOUT_S)
        except OSError as error:
            return describe(error)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise error_from_status(error, "the scheduler refuses this node: ") from None
            if hints_at_certs(error) and not self._is_registered:
                return "the connection is not accepted: have both the same --certs?"
            return error.code().name.lower().replace("_", " ")
        if response.epoch != info.epoch:
            self.leave(info.epoch)
        self._is_stuck = response.is_stuck
        needless = set(response.discard).intersection(info.checkpoints)
        if needless and (self._discarding is None or self._discarding.done()):
            self._discarding = asyncio.ensure_future(
                asyncio.to_thread(self.vault.discard, needless)
            )
        return None

    async def _info(self) -> NodeInfo:
        address, session = await self._advertised(), self._session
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
            versions=machine.versions(),
            budget_bytes=self.settings.budget_bytes,
            advice=self.hardware.advice,
        )

    async def _advertised(self) -> Address:
        listening = self._server.address
        if self.settings.advertise or not listening.is_wildcard:
            return self.settings.advertise or listening
        # Not for each heartbeat: a name server that is out of reach must not silence the node.
        if self._scheduler_socket is None or not self._is_registered:
            try:
                self._scheduler_socket = await asyncio.to_thread(resolve, self.settings.scheduler)
            except OSError:
                if self._scheduler_socket is None:
                    raise
        return Address(_own_host_towards(*self._scheduler_socket), listening.port)


def _own_host_towards(family: socket.AddressFamily, where: Where) -> str:
    """Connecting a UDP socket sends nothing, but makes the kernel choose the route."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(where)
        return str(probe.getsockname()[0])

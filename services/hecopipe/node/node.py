"""A node as a service: its gRPC server, its heartbeat, and its life from start to exit."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, describe
from hecopipe.link import endpoint
from hecopipe.node.heartbeat import Heartbeat
from hecopipe.node.host import NodeSettings, SessionHost
from hecopipe.node.node_service import NodeService
from hecopipe.node.stage_service import StageService
from hecopipe.node.stage_session import StageSession
from hecopipe.node.worker_service import WorkerService
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server
from hecopipe.schema.status import NodeInfo, check_node_name

log = logging.getLogger(__name__)

_WIND_DOWN_S = 300.0


class Node:
    def __init__(self, settings: NodeSettings) -> None:
        self._server = server = Server(settings.listen, settings.health_listen)
        name = check_node_name(settings.name or f"{socket.gethostname()}-{server.address.port}")
        self._host = host = SessionHost(settings, endpoint.Endpoint(name, server, settings.routes))
        ends = settings.scheduler, settings.advertise, server, host.endpoint
        self._heartbeat = Heartbeat(*ends, self._info, self._on_answer)
        self._tidying: asyncio.Future[None] | None = None
        self._incarnation, self._is_leaving = secrets.randbits(53), False
        self._services = [endpoint.SERVICE, NodeService(host, server).NAME]
        stage_service = StageService(host, server)  # a worker is measured through it too
        if settings.role != "worker":
            self._services.append(stage_service.NAME)
        if settings.role != "stage":
            self._services.append(WorkerService(host, server).NAME)

    async def run(self, on_listening: Callable[[Address], None]) -> None:
        """Serve until cancelled."""
        await self._server.start(self._services)
        on_listening(self._server.address)
        working, failure = map(asyncio.ensure_future, (self._work(), self._host.compute.failure()))
        try:
            await asyncio.wait([working, failure], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            working.cancel()
            await self._server.fail(await failure)
        finally:
            working.cancel()
            failure.cancel()
            self._host.leave()
            await self._server.stop()

    async def _work(self) -> NoReturn:
        await self._host.compute.call(self._host.start_hardware)
        await self._heartbeat.run()

    async def wind_down(self) -> None:
        """A stage lets its job save a checkpoint first."""
        self._is_leaving = True
        if isinstance(self._host.current, StageSession):
            log.info("leaving once the job has saved; a second signal does not wait for that")
        give_up_at = time.monotonic() + _WIND_DOWN_S
        while isinstance(self._host.current, StageSession) and time.monotonic() < give_up_at:
            if not self._heartbeat.is_registered:
                return
            await asyncio.sleep(0.05)

    def _on_answer(
        self, info: NodeInfo, plan_id: int, discard: set[str], manifests: list[bytes]
    ) -> None:
        if plan_id != info.epoch:
            self._host.leave(info.epoch)
        needless = discard.intersection(info.checkpoints)
        if (needless or manifests) and (self._tidying is None or self._tidying.done()):
            self._tidying = asyncio.ensure_future(
                asyncio.to_thread(self._tidy, manifests, needless)
            )

    def _tidy(self, manifests: list[bytes], needless: set[str]) -> None:
        """Manifests first, so that the newer checkpoints can be found before the older ones go."""
        try:
            for manifest in map(Manifest.unpacked, manifests):
                if self._host.checkpoint_store.folder(manifest.name).is_dir():
                    self._host.checkpoint_store.write_manifest(manifest)
        except (OSError, HecopipeError) as error:  # on a full disk, deleting is what helps
            log.warning("a checkpoint's manifest is not kept here: %s", describe(error))
        if needless:
            self._host.checkpoint_store.discard(needless)

    def _info(self, address: Address) -> NodeInfo:
        host, session = self._host, self._host.current
        return NodeInfo(
            name=host.endpoint.name,
            address=str(address),
            incarnation=self._incarnation,
            device=host.hardware.device.type,
            threads=host.hardware.threads,
            epoch=session.plan_id if session else 0,
            progress=host.progress,
            weight_bytes=session.weight_bytes if session else 0,
            links=session.exchange.stats() if session else (),
            machine=machine.identity(),
            cores=machine.cores(),
            role=host.settings.role,
            failure=session.failure.reason if session else "",
            failure_is_setback=session is not None and session.failure.is_setback,
            busy_s=host.watchdog.busy_s,
            longest_s=host.watchdog.longest_s,
            chore_s=host.watchdog.chore_s,
            is_leaving=self._is_leaving,
            checkpoints=tuple(self._host.checkpoint_store.names()),
            committed=tuple(self._host.checkpoint_store.committed()),
            versions=machine.versions(),
            budget_bytes=host.settings.budget_bytes,
            advice=host.hardware.advice,
        )

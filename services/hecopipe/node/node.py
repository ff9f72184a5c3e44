"""A node as a service: its gRPC server, its heartbeat, its start-up and its shutdown."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from hecopipe.checkpoint.manifest import Manifest
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, describe
from hecopipe.core.tasks import run_guarded
from hecopipe.link import endpoint
from hecopipe.node.heartbeat import Heartbeat
from hecopipe.node.host import NodeSettings, SessionHost
from hecopipe.node.mirror_service import MirrorService
from hecopipe.node.node_service import NodeService
from hecopipe.node.stage_service import StageService
from hecopipe.node.worker_service import WorkerService
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server
from hecopipe.schema.status import NodeInfo, check_node_name
from hecopipe.storage.files import CLEAR_EVERY_S
from hecopipe.v1.scheduler_pb2 import HeartbeatResponse

log = logging.getLogger(__name__)

_WIND_DOWN_S = 300.0


class Node:
    def __init__(self, settings: NodeSettings) -> None:
        self._server = server = Server(settings.listen, settings.health_listen)
        name = check_node_name(settings.name or f"{socket.gethostname()}-{server.address.port}")
        self._host = host = SessionHost(settings, endpoint.Endpoint(name, server, settings.routes))
        ends = settings.scheduler, settings.advertise, server, host.endpoint, host.fence
        self._heartbeat = Heartbeat(*ends, self._info, self._on_response)
        self._pruning: asyncio.Future[None] | None = None
        self._incarnation, self._is_leaving = secrets.randbits(53), False
        self._services = [endpoint.SERVICE, NodeService(host, server).NAME]
        self._services.append(MirrorService(host, server).NAME)
        stage_service = StageService(host, server)  # a worker is measured through it too
        if settings.role != "worker":
            self._services.append(stage_service.NAME)
        if settings.role != "stage":
            self._services.append(WorkerService(host, server).NAME)

    async def run(self, on_listening: Callable[[Address], None]) -> None:
        """Serve until cancelled, or until the compute thread dies."""
        await self._server.start(self._services)
        on_listening(self._server.address)
        try:
            failure = await run_guarded(
                self._host.compute.failure(), self._work(), self._clear_files()
            )
            await self._server.fail(failure)
        finally:
            self._host.leave()
            await self._server.stop()

    async def _work(self) -> NoReturn:
        await self._host.compute.call(self._host.start_hardware)
        await self._heartbeat.run()

    async def _clear_files(self) -> NoReturn:
        while True:
            if self._host.current is None:
                with suppress(HecopipeError, OSError):  # without the records, all may be wanted
                    wanted = await asyncio.to_thread(self._host.records.inputs)
                    await asyncio.to_thread(self._host.store.clear_unused, time.time(), wanted)
            await asyncio.sleep(CLEAR_EVERY_S)

    async def wind_down(self) -> None:
        """Announce that the node is leaving. On a stage, wait for the job to save a checkpoint."""
        self._is_leaving = True
        await self._heartbeat.send_now()

        def has_state() -> bool:
            return bool(self._host.current and self._host.current.has_state)

        if has_state():
            log.info("leaving once the job has saved; a second signal does not wait for that")
        give_up_at = time.monotonic() + _WIND_DOWN_S
        while has_state() and time.monotonic() < give_up_at:
            if not self._heartbeat.is_registered:
                return
            await asyncio.sleep(0.05)

    def _on_response(self, info: NodeInfo, response: HeartbeatResponse) -> None:
        if response.epoch != info.epoch:
            self._host.leave(info.epoch)
        stale, manifests = set(response.discard) & set(info.checkpoints), list(response.manifests)
        if (stale or manifests) and (self._pruning is None or self._pruning.done()):
            self._pruning = asyncio.ensure_future(asyncio.to_thread(self._prune, manifests, stale))

    def _prune(self, manifests: list[bytes], stale: set[str]) -> None:
        """Delete stale checkpoints, but first write the manifests that commit the newer ones."""
        try:
            for manifest in map(Manifest.unpacked, manifests):
                if self._host.checkpoint_store.folder(manifest.name).is_dir():
                    self._host.checkpoint_store.write_manifest(manifest)
        except (OSError, HecopipeError) as error:  # on a full disk, deleting is what helps
            log.warning("cannot store a checkpoint's manifest on this node: %s", describe(error))
        if stale:
            self._host.checkpoint_store.discard(stale)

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
            chore_s=host.watchdog.long_operation_s,
            is_leaving=self._is_leaving,
            checkpoints=tuple(host.checkpoint_store.names()),
            committed=tuple(host.checkpoint_store.committed()),
            versions=machine.versions(),
            budget_bytes=host.settings.budget_bytes,
            advice=host.hardware.advice,
        )

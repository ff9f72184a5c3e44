"""A paired device's agent: it stays in touch with the cluster, and runs the device's services."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from hecopipe.agent.child import Child
from hecopipe.agent.ports import check_host, first_ports
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.core.tasks import run_guarded
from hecopipe.dashboard import DEFAULT_PORT as DASHBOARD_PORT
from hecopipe.dashboard.server import Dashboard
from hecopipe.membership.codes import Invitations
from hecopipe.membership.device import MEMBERS_OFFSET, NODE_OFFSET, PAIRING_OFFSET, REVOKED, Device
from hecopipe.membership.discovery import Discovery
from hecopipe.membership.pairing import MAX_REQUEST_BYTES, PairingServer
from hecopipe.membership.peers import POLL_S, Peers
from hecopipe.membership.service import MembersService
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server

log = logging.getLogger(__name__)

_NODE_FLAGS = "device", "threads", "memory", "model-dir", "log-format"
_SCHEDULER_FLAGS = "grace-seconds", "model-dir", "log-format"


class Agent:
    def __init__(self, device: Device, on_ready: Callable[[Agent], Awaitable[None]]) -> None:
        self.device, self._on_ready = device, on_ready
        self._server, self.discovery = self._bind(), Discovery(device.settings.host)
        self._peers, self._invitations = Peers(device, self.discovery), Invitations()
        MembersService(device, self._peers, self._invitations, self._server)
        # A model's folder whose disk is not there must not keep the device from starting.
        folders = [
            each for each in device.settings.options.get("model-dir", ()) if Path(each).is_dir()
        ]
        self._options = device.settings.options | {"model-dir": folders}
        self._scheduler = Child("scheduler", self._scheduler_arguments)
        self._node = Child("node", self._node_arguments)

    async def run(self, on_listening: Callable[[Address], None]) -> None:
        """Serve until cancelled, or until the device is revoked."""
        device, settings = self.device, self.device.settings
        pairing, port = PairingServer(device, self._invitations), settings.port + PAIRING_OFFSET
        try:
            listener = await asyncio.start_server(
                pairing.serve, settings.host, port, limit=MAX_REQUEST_BYTES
            )
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        await self._server.start([MembersService.NAME])
        await self._server.set_health(ready=True)
        on_listening(Address(settings.host, settings.port))
        try:
            await run_guarded(
                self._follow_role(),
                self._announce(),
                self.discovery.run(device.fingerprint, settings.port),
                self._peers.run(),
                self._scheduler.run(),
                self._node.run(),
            )
        finally:
            listener.close()
            await self._server.stop()

    async def wind_down(self) -> None:
        await self._scheduler.wind_down()  # first, since it needs the node to save a job
        await self._node.wind_down()

    async def _announce(self) -> None:
        await self._on_ready(self)
        await asyncio.Event().wait()

    async def _follow_role(self) -> NoReturn:
        """Say who runs the scheduler, and serve the dashboard while this device does."""
        device, leader, page = self.device, "", None
        try:
            while not device.is_revoked:
                if leader != (leader := device.roster.leader):
                    log.info(
                        "this is %s; %s runs the scheduler",
                        device.name,
                        device.roster.name_of(leader),
                    )
                    if page:
                        await asyncio.to_thread(page.close)
                    page = self._open_dashboard() if device.is_leader else None
                await asyncio.sleep(POLL_S)
            raise InputError(REVOKED)
        finally:
            if page:
                page.shutdown()

    def _open_dashboard(self) -> Dashboard:
        try:
            page = Dashboard(self.device.scheduler(), Address("127.0.0.1", DASHBOARD_PORT))
        except InputError:
            page = Dashboard(self.device.scheduler(), Address("127.0.0.1", 0))
        log.info("dashboard at %s", page.url)
        return page

    def _bind(self) -> Server:
        device, failure = self.device, InputError("no ports are free")
        check_host(device.settings.host)
        for port in first_ports(device.settings):
            try:
                server = Server(Address(device.settings.host, port + MEMBERS_OFFSET, device.certs))
            except InputError as error:  # another device on this machine was quicker
                failure = error
                continue
            if port != device.settings.port:
                device.save(replace(device.settings, port=port))
            return server
        raise failure

    def _scheduler_arguments(self) -> list[str]:
        return self._arguments("scheduler", 0, _SCHEDULER_FLAGS) if self.device.is_leader else []

    def _node_arguments(self) -> list[str]:
        with suppress(HecopipeError):  # the scheduler has not been found yet
            scheduler = f"--scheduler={self.device.scheduler()}"
            return [*self._arguments("node", NODE_OFFSET, _NODE_FLAGS), scheduler]
        return []

    def _arguments(self, service: str, offset: int, flags: tuple[str, ...]) -> list[str]:
        device, settings = self.device, self.device.settings
        return [
            service,
            f"--device-state={device.state}",
            f"--state={device.folder / service}",
            f"--listen={Address(settings.host, settings.port + offset)}",
            *(f"--{flag}={value}" for flag in flags for value in self._options.get(flag, ())),
        ]

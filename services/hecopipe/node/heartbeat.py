"""A node's heartbeat, which registers it with its scheduler and sets its health status."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import grpc

from hecopipe.core.errors import HecopipeError, describe
from hecopipe.link.endpoint import Endpoint
from hecopipe.node.fence import Fence
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import hints_at_certs, open_channel
from hecopipe.rpc.convert import to_fields
from hecopipe.rpc.errors import error_from_status
from hecopipe.rpc.server import Server
from hecopipe.rpc.udp_port import Where, resolve
from hecopipe.schema.status import SCHEDULER, NodeInfo
from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_TIMEOUT_S = 4.0


class Heartbeat:
    """Sends `describe_node(advertised_address)` to the scheduler every second.

    `on_response` gets what was sent, and the scheduler's response to it."""

    def __init__(
        self,
        scheduler: Address,
        advertise: Address | None,
        server: Server,
        endpoint: Endpoint,
        fence: Fence,
        describe_node: Callable[[Address], NodeInfo],
        on_response: Callable[[NodeInfo, scheduler_pb2.HeartbeatResponse], None],
    ) -> None:
        self._scheduler, self._advertise = scheduler, advertise
        self._server, self._endpoint = server, endpoint
        self._describe_node, self._on_response = describe_node, on_response
        self.is_registered: bool | None = None  # until the first try
        self._is_stuck, self._fence, self._replaced = False, fence, 0
        self._scheduler_socket: tuple[socket.AddressFamily, Where] | None = None

    async def run(self) -> NoReturn:
        name, scheduler = self._endpoint.name, self._scheduler
        while True:
            # A new connection after each failure: the old one may be backing off for long.
            async with open_channel(self._endpoint.route(SCHEDULER, scheduler)) as channel:
                stub = scheduler_pb2_grpc.SchedulerStub(channel)
                while not (problem := await self._beat(stub)):
                    if not self.is_registered:
                        log.info("registered as %s with the scheduler at %s", name, scheduler)
                    self.is_registered = True
                    await self._server.set_health(ready=not self._is_stuck, live=not self._is_stuck)
                    await asyncio.sleep(_INTERVAL_S)
            if self.is_registered is not False:
                log.warning("no scheduler answers at %s (%s); waiting for it", scheduler, problem)
            self.is_registered = False
            await self._server.set_health(ready=False, live=not self._is_stuck)
            await asyncio.sleep(_INTERVAL_S / 4)

    async def send_now(self) -> None:
        """Send one more heartbeat, without waiting long, since the node may be about to end."""
        if self.is_registered:
            async with open_channel(self._endpoint.route(SCHEDULER, self._scheduler)) as channel:
                with suppress(asyncio.TimeoutError, HecopipeError):
                    await asyncio.wait_for(
                        self._beat(scheduler_pb2_grpc.SchedulerStub(channel)), _INTERVAL_S
                    )

    async def _beat(self, stub: scheduler_pb2_grpc.SchedulerStub) -> str | None:
        """Send one heartbeat. Return None, or what went wrong if another try may succeed."""
        try:
            info = self._describe_node(await self._advertised())
            request = scheduler_pb2.HeartbeatRequest(
                node=to_fields(info), replaced_scheduler=self._replaced
            )
            response = await stub.Heartbeat(request, timeout=_TIMEOUT_S)
        except OSError as error:
            return describe(error)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise error_from_status(error, "the scheduler refuses this node: ") from None
            is_paired = self._server.admission is not None
            if hints_at_certs(error) and not (self.is_registered or is_paired):
                return "the connection is not accepted: do both use the same --certs?"
            return error.code().name.lower().replace("_", " ")
        if not await self._fence.follow(response.scheduler):
            self._replaced = response.scheduler
            return "the one that answers has been replaced"
        self._replaced = 0
        self._is_stuck = response.is_stuck
        self._on_response(info, response)
        return None

    async def _advertised(self) -> Address:
        listening = self._server.address
        if self._advertise or not listening.is_wildcard:
            return self._advertise or listening
        # Cached, so that an unreachable DNS server does not stop the heartbeats.
        if self._scheduler_socket is None or not self.is_registered:
            try:
                self._scheduler_socket = await asyncio.to_thread(resolve, self._scheduler)
            except OSError:
                if self._scheduler_socket is None:
                    raise
        return Address(_own_host_towards(*self._scheduler_socket), listening.port)


def _own_host_towards(family: socket.AddressFamily, where: Where) -> str:
    """Return the local IP address that routes to `where`. Connecting by UDP sends no packet."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(where)
        return str(probe.getsockname()[0])

"""A gRPC server with health checks and reflection."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address
from hecopipe.rpc.admission import Admission
from hecopipe.rpc.certs import Certs
from hecopipe.rpc.udp_port import bind_udp, resolve

# A health check under this name says only that the process works, whatever the network does.
LIVENESS = "liveness"

_FREE_PORT_TRIES = 20
_FAILING_S = 2.0
_OPTIONS = (
    # With it, gRPC's default, a second server on a port would silently take half the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # which is what newer releases go by
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
)


class Server:
    """A gRPC server, and a UDP socket on the same port. Add servicers to `grpc`, then `start`.

    At `health_listen` it answers only health checks, in plaintext, as Kubernetes sends them.
    """

    def __init__(self, listen: Address, health_listen: Address | None = None) -> None:
        is_paired = listen.certs is not None and listen.certs.members is not None
        self.admission = Admission(listen.certs) if listen.certs and is_paired else None
        self._admitting: asyncio.Task[NoReturn] | None = None
        interceptors = [self.admission] if self.admission else []
        self.grpc = grpc.aio.server(options=_OPTIONS, interceptors=interceptors)
        try:
            self.udp, self.address = self._bind(listen)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                problem = f"port {listen.port} is in use on {listen.host}"
            else:
                problem = f"cannot listen on {listen} ({error.strerror})"
            raise InputError(f"{problem}: choose another --listen") from None
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []
        self._servers = [self.grpc]
        if health_listen:
            self._servers.append(grpc.aio.server(options=_OPTIONS))
            try:
                self._servers[-1].add_insecure_port(str(health_listen))
            except RuntimeError:
                problem = f"cannot listen on {health_listen}"
                raise InputError(f"{problem}: choose another --health-listen") from None

    async def start(self, services: Iterable[str]) -> None:
        self._services = list(services)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        await self.set_health(ready=False)
        if self.admission:
            self._admitting = asyncio.create_task(self.admission.run())
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()

    async def set_health(self, *, ready: bool, live: bool = True) -> None:
        statuses = health_pb2.HealthCheckResponse
        states = {LIVENESS: live} | dict.fromkeys(("", *self._services), ready)
        for name, good in states.items():
            await self._health.set(name, statuses.SERVING if good else statuses.NOT_SERVING)

    async def fail(self, error: Exception) -> NoReturn:
        """Fail all health checks briefly, so that watchers notice, and then raise `error`."""
        await self._health.enter_graceful_shutdown()
        await asyncio.sleep(_FAILING_S)
        raise error  # exiting gets the service restarted where nothing acts on its health

    async def stop(self) -> None:
        if self._admitting:
            self._admitting.cancel()
        await self._health.enter_graceful_shutdown()
        for server in self._servers:
            await server.stop(grace=0.2)

    def _bind(self, listen: Address) -> tuple[socket.socket, Address]:
        """Bind UDP, then gRPC: only the socket's errors say what is wrong with an address."""
        for _ in range(1 if listen.port else _FREE_PORT_TRIES):
            udp = bind_udp(*resolve(listen))
            address = replace(listen, port=udp.getsockname()[1])
            try:
                self._add_port(address)
                return udp, address
            except RuntimeError:
                udp.close()
        raise OSError(errno.EADDRINUSE, "in use")

    def _add_port(self, address: Address) -> None:
        if (certs := address.certs) is None:
            self.grpc.add_insecure_port(str(address))
            return
        served = certs.current()

        def renewed() -> Any:
            """Return the configuration if it has changed. gRPC asks before each handshake."""
            nonlocal served
            return None if served is (served := certs.current()) else _configuration(served)

        credentials = grpc.dynamic_ssl_server_credentials(
            _configuration(served), renewed, require_client_authentication=True
        )
        self.grpc.add_secure_port(str(address), credentials)


def _configuration(certs: Certs) -> grpc.ServerCertificateConfiguration:
    pairs = [(certs.key, certs.certificate)]
    return grpc.ssl_server_certificate_configuration(pairs, certs.authority)

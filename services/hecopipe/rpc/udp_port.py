"""Binding UDP sockets. A service's has the same port number as its gRPC server."""

from __future__ import annotations

import socket
from typing import Any

from hecopipe.rpc.address import Address

Where = tuple[Any, ...]

_BUFFER_BYTES = 4 << 20


def resolve(address: Address) -> tuple[socket.AddressFamily, Where]:
    """Resolve an address, blocking. IPv4 wins, so that both ends pick the same one of two."""
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
    family, _, _, _, where = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, where


def bind_udp(family: socket.AddressFamily, where: Where) -> socket.socket:
    bound = socket.socket(family, socket.SOCK_DGRAM)
    try:
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            bound.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        bound.setblocking(False)
        bound.bind(where)
    except OSError:
        bound.close()
        raise
    return bound

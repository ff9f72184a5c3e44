"""Socket options that gRPC has no setting for."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from pathlib import Path

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def tune_connections(port: int) -> None:
    """Tune this process's TCP connections to that port, where the system allows it.

    BBR does not take random loss for congestion, as cubic does. And a connection that was given
    up must not go on to deliver its buffer, which has since been sent another way.
    """
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if not descriptor.readlink().name.startswith("socket:"):
                continue
            borrowed = socket.socket(fileno=int(descriptor.name))
            try:
                if borrowed.type == socket.SOCK_STREAM and borrowed.getpeername()[1:2] == (port,):
                    borrowed.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
            finally:
                borrowed.detach()

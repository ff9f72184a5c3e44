"""A UDP socket on the event loop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from hecopipe.harq.packets import MAX_PACKET_BYTES
from hecopipe.rpc.udp_port import Where

# A carrier's own packets start with a zero, which none of the engine's does. The ping has a full
# packet's size, so that a path that drops those is found out.
PING = bytes(MAX_PACKET_BYTES)
PONG = bytes(1)

_IP_AND_UDP_HEADER_BYTES = 28
_MOST_PER_BATCH = 256

Datagrams = list[tuple[bytes, Where]]


class UdpSocket:
    """Reads in batches: asyncio's own datagram protocol costs several times more per packet."""

    def __init__(self, bound: socket.socket, on_batch: Callable[[Datagrams], None]) -> None:
        self._socket = bound
        self._on_batch, self._loop = on_batch, asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._drain)

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    def send(self, datagrams: Iterable[bytes], where: Where) -> int:
        """Returns the bytes on the wire. What the kernel refuses is lost like any other packet."""
        size = 0
        for datagram in datagrams:
            try:
                size += self._socket.sendto(datagram, where) + _IP_AND_UDP_HEADER_BYTES
            except OSError:
                continue
        return size

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()

    def _drain(self) -> None:
        batch: Datagrams = []
        with suppress(OSError):
            for _ in range(_MOST_PER_BATCH):
                batch.append(self._socket.recvfrom(2048))
        if batch:
            self._on_batch(batch)

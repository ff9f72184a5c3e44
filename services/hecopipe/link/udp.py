"""A UDP socket on the event loop."""

from __future__ import annotations

import asyncio
import errno
import math
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby, islice

from hecopipe.harq.packets import MAX_PACKET_BYTES
from hecopipe.rpc.udp_port import Where

# A carrier's own packets start with a zero, which no HARQ packet does. The ping has a full
# packet's size, to detect a path that drops those.
PING = bytes(MAX_PACKET_BYTES)
PONG = bytes(1)

_IP_AND_UDP_HEADER_BYTES = 28
_MAX_PER_BATCH = 256
# With GSO and GRO, Linux sends or receives a run of equal-sized datagrams in one system call.
_UDP_SEGMENT, _UDP_GRO = 103, 104
_MAX_PER_RUN = 48
_RUN_BYTES, _CMSG_BYTES = 1 << 16, socket.CMSG_SPACE(4)
_NO_SEGMENTATION = (errno.EIO, errno.EINVAL, errno.ENOPROTOOPT, errno.EMSGSIZE)
# Waking up costs more than a datagram does, so while they trickle in they are read on a timer.
_GATHER_S = 0.004
_GATHER_BELOW = 32

Datagrams = list[tuple[bytes, Where]]


class UdpSocket:
    """Reads in batches: asyncio's own datagram protocol costs several times more per packet.

    With `gathers`, a datagram that closely follows others may wait four milliseconds."""

    def __init__(
        self, bound: socket.socket, on_batch: Callable[[Datagrams], None], *, gathers: bool = False
    ) -> None:
        self._socket, self._gathers = bound, gathers
        self._on_batch, self._loop = on_batch, asyncio.get_running_loop()
        self._has_gso = False
        with suppress(OSError):
            bound.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, 0)
            self._has_gso = True
            bound.setsockopt(socket.SOL_UDP, _UDP_GRO, 1)
        self._timer: asyncio.TimerHandle | None = None
        self._read_at = -math.inf
        self._loop.add_reader(bound, self._drain)

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    def send(self, datagrams: Iterable[bytes], where: Where) -> int:
        """Send datagrams, and return the bytes on the wire. Refused ones count as lost."""
        size = 0
        for _, alike in groupby(datagrams, len):
            while run := list(islice(alike, _MAX_PER_RUN if self._has_gso else 1)):
                size += self._send_run(run, where)
        return size

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket)
            self._socket.close()

    def _send_run(self, run: list[bytes], where: Where) -> int:
        segment = (socket.SOL_UDP, _UDP_SEGMENT, len(run[0]).to_bytes(2, sys.byteorder))
        try:
            size = self._socket.sendmsg(run, [segment] if len(run) > 1 else [], 0, where)
        except OSError as error:
            if len(run) == 1 or error.errno not in _NO_SEGMENTATION:
                return 0
            self._has_gso = False  # as with many Wi-Fi drivers
            return self.send(run, where)
        return size + len(run) * _IP_AND_UDP_HEADER_BYTES

    def _drain(self) -> None:
        batch, now = self._read(), self._loop.time()
        follows_closely = self._timer is not None or now - self._read_at < _GATHER_S
        self._read_at = now
        if self._gathers and follows_closely and 0 < len(batch) < _GATHER_BELOW:
            if self._timer is None:
                self._loop.remove_reader(self._socket)
            self._timer = self._loop.call_later(_GATHER_S, self._drain)
        elif self._timer is not None:
            self._timer = None
            self._loop.add_reader(self._socket, self._drain)
        if batch:
            self._on_batch(batch)

    def _read(self) -> Datagrams:
        batch: Datagrams = []
        receive = self._socket.recvmsg
        with suppress(OSError):
            while len(batch) < _MAX_PER_BATCH:
                run, cmsgs, _, source = receive(_RUN_BYTES, _CMSG_BYTES)
                if cmsgs:
                    size = int.from_bytes(cmsgs[0][2], sys.byteorder)
                    batch += [(run[at : at + size], source) for at in range(0, len(run), size)]
                else:
                    batch.append((run, source))
        return batch

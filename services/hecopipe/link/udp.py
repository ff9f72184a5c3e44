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

# A carrier's own packets start with a zero, which none of the engine's does. The ping has a full
# packet's size, so that a path that drops those is found out.
PING = bytes(MAX_PACKET_BYTES)
PONG = bytes(1)

_IP_AND_UDP_HEADER_BYTES = 28
_MAX_PER_BATCH = 256
# Linux can take and give a run of equal datagrams in one call. On the wire they stay apart.
_UDP_SEGMENT, _UDP_GRO = 103, 104
_MAX_PER_RUN = 48
_RUN_BYTES, _NOTE_BYTES = 1 << 16, socket.CMSG_SPACE(4)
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
        self._sends_runs = False
        with suppress(OSError):
            bound.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, 0)
            self._sends_runs = True
            bound.setsockopt(socket.SOL_UDP, _UDP_GRO, 1)
        self._timer: asyncio.TimerHandle | None = None
        self._read_at = -math.inf
        self._loop.add_reader(bound, self._drain)

    @property
    def port(self) -> int:
        return int(self._socket.getsockname()[1])

    def send(self, datagrams: Iterable[bytes], where: Where) -> int:
        """Returns the bytes on the wire. What the kernel refuses is lost like any other packet."""
        size = 0
        for _, alike in groupby(datagrams, len):
            while run := list(islice(alike, _MAX_PER_RUN if self._sends_runs else 1)):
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
            self._sends_runs = False  # as with many Wi-Fi drivers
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
                run, notes, _, source = receive(_RUN_BYTES, _NOTE_BYTES)
                if notes:
                    size = int.from_bytes(notes[0][2], sys.byteorder)
                    batch += [(run[at : at + size], source) for at in range(0, len(run), size)]
                else:
                    batch.append((run, source))
        return batch

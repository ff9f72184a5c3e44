"""Choosing the carrier for a link's packets, UDP or a gRPC stream, and migrating when it stalls.

Silence can mean that the radio is out, or only this carrier: a blocked port, a stale NAT entry, a
TCP connection deep in back-off. So when feedback stops, new gRPC connections are tried while the
old carrier stays in use. A completed handshake proves that the network is up:

    on gRPC          it replaces the old stream
    on UDP, `auto`   if UDP is still silent a moment later, the link falls back to it; UDP is then
                     pinged from a new port now and then, and taken up again when it answers
    on UDP, `udp`    the link moves to a new port, and after a few such tries it fails
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from hecopipe.core.errors import HecopipeError
from hecopipe.harq.congestion import DATAGRAMS, STREAM, PathKind
from hecopipe.harq.flight import SentPackets
from hecopipe.link import udp
from hecopipe.link.sealing import Seal
from hecopipe.link.stream import Stream, dial
from hecopipe.rpc.address import Address
from hecopipe.rpc.udp_port import Where, bind_udp, resolve
from hecopipe.schema.spec import CarrierName
from hecopipe.v1 import link_pb2

log = logging.getLogger(__name__)

_TICK_S = 0.1
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 1.0, 5.0
_DIAL_EVERY_S = 0.3
# UDP's own probes find the end of an outage, and handshakes would fill a channel that is fading.
_UDP_PATIENCE_S, _UDP_DIAL_EVERY_S = 3.0, 1.5
_UDP_GRACE_S = 0.6
_UDP_TRIES = 5
_PINGS = 10
_FIRST_UDP_RETRY_S, _LAST_UDP_RETRY_S = 2.0, 30.0


class Carriers:
    """Sends one link's packets on the carrier that works now, and passes its feedback on."""

    def __init__(
        self,
        address: Address,
        wanted: CarrierName,
        hello: link_pb2.Hello,
        flight: SentPackets,
        on_packet: Callable[[bytes], None],
        on_path: Callable[[PathKind], None],
        on_wire: Callable[[int], None],
    ) -> None:
        self._address, self._wanted, self._hello, self._flight = address, wanted, hello, flight
        self._on_packet, self._on_path, self._on_wire = on_packet, on_path, on_wire
        self._loop = asyncio.get_running_loop()
        self.current = ""  # until the first Welcome
        self.udp_is_blocked = False
        self._stream: Stream | None = None
        self._seal: Seal | None = None
        self._socket: udp.UdpSocket | None = None
        self._where: Where = ()
        self._udp_heard_at = 0.0
        self._udp_failures = 0

    def send(self, packets: list[bytes], stream_write_bytes: int) -> None:
        if self.current == "udp":
            self._send_datagrams(packets)
        elif self._stream:
            self._on_wire(self._stream.send(packets, stream_write_bytes))

    async def run(self) -> NoReturn:
        """Connect, and replace carriers that stall. Raise when the link cannot go on."""
        prober = None
        try:
            await self._connect()
            if self._wanted == "auto":
                prober = asyncio.create_task(self._probe_udp())
            while True:
                await asyncio.sleep(_TICK_S)
                if self._needs_stream():
                    await self._recover()
        finally:
            if prober:
                prober.cancel()
            for carrier in (self._stream, self._socket):
                if carrier:
                    carrier.close()

    async def _connect(self) -> None:
        self._stream = await dial(self._new_stream, _DIAL_EVERY_S, lambda: True)
        assert self._stream is not None
        welcome = self._stream.welcome.result()
        assert welcome is not None
        self._hello.resumes = True
        self._seal = Seal(
            self._hello.udp_secret, welcome.udp_salt, welcome.udp_token, is_sender=True
        )
        if self._wanted == "udp":
            await self._open_socket()
        self._use("udp" if self._wanted == "udp" else "grpc")

    @property
    def _timeout_s(self) -> float:
        least_s = _UDP_PATIENCE_S if self._has_used_udp else _MIN_TIMEOUT_S
        return min(max(3 * self._flight.rtt_s, least_s), _MAX_TIMEOUT_S)

    @property
    def _has_used_udp(self) -> bool:
        """Whether UDP is the carrier, and has been heard to work."""
        return self.current == "udp" and bool(self._udp_heard_at) and not self._udp_failures

    def _is_silent(self) -> bool:
        return self._flight.silent_s(self._loop.time()) > self._timeout_s

    def _needs_stream(self) -> bool:
        return self._stream is None or self._stream.has_ended or self._is_silent()

    def _new_stream(self) -> Stream:
        return Stream(self._address, self._hello, self._on_packet)

    async def _recover(self) -> None:
        every_s = max(
            _UDP_DIAL_EVERY_S if self._has_used_udp else _DIAL_EVERY_S, self._flight.rtt_s
        )
        stream = await dial(self._new_stream, every_s, self._needs_stream)
        if stream is None:
            return
        if not self._needs_stream():  # the old one came back first
            stream.close()
            return
        assert self._stream is not None
        self._stream.close()
        self._stream = stream
        if self.current == "grpc":
            self._use("grpc")
        elif self._is_silent():
            await self._validate_udp()
        # Feedback on the new carrier takes a round trip.
        give_up_at = self._loop.time() + self._timeout_s
        while self._is_silent() and self._loop.time() < give_up_at:
            await asyncio.sleep(_TICK_S)

    async def _validate_udp(self) -> None:
        welcomed_at = self._loop.time()
        await asyncio.sleep(_UDP_GRACE_S + 2 * self._flight.rtt_s)
        if self._udp_heard_at > welcomed_at:
            return
        if self._wanted == "auto":
            self._report_blocked()
            self._use("grpc")
            return
        self._udp_failures += 1
        if self._udp_failures >= _UDP_TRIES:
            raise HecopipeError(
                "gRPC passes but UDP does not: open that port, or use --carrier auto"
            )
        await self._open_socket()

    async def _probe_udp(self) -> NoReturn:
        wait_s = _FIRST_UDP_RETRY_S
        while True:
            await self._open_socket()
            for _ in range(_PINGS):
                if self.current != "udp":
                    self._send_datagrams([udp.PING])
                    await asyncio.sleep(_TICK_S)
            if self.current == "udp":
                wait_s = _FIRST_UDP_RETRY_S
            elif wait_s > _FIRST_UDP_RETRY_S:
                self._report_blocked()
            while self.current == "udp":
                await asyncio.sleep(_FIRST_UDP_RETRY_S)
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LAST_UDP_RETRY_S)

    def _report_blocked(self) -> None:
        if not self.udp_is_blocked:
            log.warning("UDP to %s does not pass: using gRPC, and trying again", self._address)
        self.udp_is_blocked = True

    def _use(self, carrier: str) -> None:
        self.current = carrier
        self._on_path(DATAGRAMS if carrier == "udp" else STREAM)

    async def _open_socket(self) -> None:
        """Move to a new local UDP port, for which no NAT has a stale entry."""
        with suppress(OSError):  # a failure shows as silence, which `run` handles
            family, self._where = await asyncio.to_thread(resolve, self._address)
            loopback = "::1" if family == socket.AF_INET6 else "127.0.0.1"
            local = loopback if self._address.is_loopback else ""
            opened = udp.UdpSocket(bind_udp(family, (local, 0)), self._on_datagrams)
            if self._socket:
                self._socket.close()
            self._socket = opened

    def _send_datagrams(self, packets: list[bytes]) -> None:
        if self._socket and self._seal:
            self._on_wire(self._socket.send(map(self._seal.close, packets), self._where))

    def _on_datagrams(self, batch: udp.Datagrams) -> None:
        assert self._seal is not None
        for packet in filter(None, (self._seal.open(datagram) for datagram, _ in batch)):
            self._udp_heard_at, self._udp_failures = self._loop.time(), 0
            if packet != udp.PONG:
                self._on_packet(packet)
            elif self.current != "udp":
                if self.udp_is_blocked:
                    log.info("UDP to %s passes again", self._address)
                self.udp_is_blocked = False
                self._use("udp")

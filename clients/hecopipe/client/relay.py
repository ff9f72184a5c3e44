"""An emulated network between local services: a relay on loopback that needs no privileges.

Each pair of hosts gets a relay port, for both TCP and UDP. Datagrams pass through the network model
one by one. A TCP stream passes in segments, and a lost one is resent a round trip later. That is an
ideal TCP, with no slow start or back-off, so it favours the gRPC carrier.
"""

from __future__ import annotations

import asyncio
import errno
import math
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, TypeVar

from hecopipe.emulator.network import Network
from hecopipe.emulator.scenario import Scenario
from hecopipe.link.udp import Datagrams, UdpSocket
from hecopipe.rpc.address import Address
from hecopipe.rpc.udp_port import Where, bind_udp

T = TypeVar("T")
# Called when a packet is due, with whether it arrived.
OnDue = Callable[[bool], None]

_LOOPBACK = "127.0.0.1"
_UDP_HEADER_BYTES, _TCP_HEADER_BYTES, _SEGMENT_BYTES = 28, 52, 1448
_MIN_TCP_WINDOW_SEGMENTS = 16


class Relay:
    """Relay traffic between hosts, on an event loop with its own thread."""

    def __init__(self, scenario: Scenario, seed: int, hosts: Iterable[str]) -> None:
        self.network: Network[OnDue] = Network(scenario, seed)
        self._rtt_s = max(2 * scenario.delay_ms / 1e3, 0.002)
        self.hosts: dict[str, Address] = {}  # each host's real address, once it listens
        self._routes: dict[tuple[str, str], Address] = {}
        self._sockets: list[UdpSocket | asyncio.Server] = []
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()
        for source, target in permutations(hosts, 2):
            self._routes[source, target] = self._call(self._listen(source, target))

    def routes_from(self, source: str) -> dict[str, Address]:
        return {to: address for (by, to), address in self._routes.items() if by == source}

    def begin(self) -> None:
        """Start the scenario's clock."""
        self._loop.call_soon_threadsafe(self.network.begin, self._loop.time())

    def close(self) -> None:
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _close(self) -> None:
        for each in self._sockets:
            each.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self, source: str, target: str) -> Address:
        flows: dict[Where, UdpSocket] = {}

        def forward(batch: Datagrams) -> None:
            for datagram, origin in batch:
                if origin not in flows:  # as a NAT does, so that replies find their way
                    flows[origin] = self._udp_socket(0, partial(send_back, origin))
                if real := self.hosts.get(target):
                    self._send_datagram(
                        source, target, datagram, flows[origin], (real.host, real.port)
                    )

        def send_back(origin: Where, batch: Datagrams) -> None:
            for datagram, _ in batch:
                self._send_datagram(target, source, datagram, front, origin)

        while True:
            server = await asyncio.start_server(partial(self._splice, source, target), _LOOPBACK, 0)
            self._sockets.append(server)
            try:
                front = self._udp_socket(server.sockets[0].getsockname()[1], forward)
                return Address(_LOOPBACK, front.port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    def _udp_socket(self, port: int, on_batch: Callable[[Datagrams], None]) -> UdpSocket:
        opened = UdpSocket(bind_udp(socket.AF_INET, (_LOOPBACK, port)), on_batch)
        self._sockets.append(opened)
        return opened

    def _send_datagram(
        self, source: str, target: str, datagram: bytes, through: UdpSocket, where: Where
    ) -> None:
        def on_due(arrived: bool) -> None:
            if arrived:
                through.send([datagram], where)

        self._offer(source, target, len(datagram) + _UDP_HEADER_BYTES, on_due)

    async def _splice(
        self, source: str, target: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        writers, tasks = [writer], []
        with suppress(OSError, KeyError, asyncio.CancelledError):
            real = self.hosts[target]
            far_reader, far_writer = await asyncio.open_connection(real.host, real.port)
            writers.append(far_writer)
            tasks.append(asyncio.create_task(self._carry(source, target, reader, far_writer)))
            tasks.append(asyncio.create_task(self._carry(target, source, far_reader, writer)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        for each in writers:
            each.close()

    async def _carry(
        self, source: str, target: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Forward one direction of a TCP stream until it ends."""
        arrived_early: dict[int, bytes] = {}
        sent = written = 0
        progress, is_open = asyncio.Event(), True

        def send(number: int, segment: bytes) -> None:
            size, callback = len(segment) + _TCP_HEADER_BYTES, partial(on_due, number, segment)
            if is_open and not self._offer(source, target, size, callback):
                callback(False)

        def on_due(number: int, segment: bytes, arrived: bool) -> None:
            nonlocal written
            if not arrived:
                self._loop.call_later(self._rtt_s, send, number, segment)
                return
            arrived_early[number] = segment
            while written in arrived_early and not writer.is_closing():
                writer.write(arrived_early.pop(written))
                written += 1
            progress.set()

        try:
            with suppress(OSError):
                while segment := await reader.read(_SEGMENT_BYTES):
                    send(sent, segment)
                    sent += 1
                    while sent - written - len(arrived_early) >= self._tcp_window_segments():
                        progress.clear()
                        await progress.wait()
                    await writer.drain()
                while written < sent:
                    progress.clear()
                    await progress.wait()
        finally:
            is_open = False

    def _tcp_window_segments(self) -> float:
        in_two_round_trips = 2 * self._rtt_s * self.network.rate_at(self._loop.time())
        return max(in_two_round_trips / _SEGMENT_BYTES, _MIN_TCP_WINDOW_SEGMENTS)

    def _offer(self, source: str, target: str, size: int, on_due: OnDue) -> bool:
        accepted = self.network.offer(self._loop.time(), source, target, size, on_due)
        self._set_timer()
        return accepted

    def _set_timer(self) -> None:
        due = self.network.next_event_at()
        if due < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(due, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        for on_due, arrived in self.network.advance(self._loop.time()):
            on_due(arrived)
        self._set_timer()

"""One host of a benchmark in which several links, and perhaps a TCP flow, share a channel.

It prints "ready", and reads a `Job` as one line of JSON. When its input closes, it prints a
`Report` in the same way. All hosts read one clock.
"""

from __future__ import annotations

import asyncio
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable

import typer
from pydantic import BaseModel

from hecopipe.bench.airlink import host_address
from hecopipe.harq.outgoing import Priority
from hecopipe.link import endpoint
from hecopipe.link.link import Link
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server

_LINK_PORT, _TCP_PORT = 7000, 7001
_CONTROL_BYTES, _CONTROL_EVERY_S = 200, 0.5
_TENSORS_AHEAD = 16
_TCP_WRITE_BYTES = 1 << 16


class Job(BaseModel):
    """What a host sends, and to which hosts."""

    tensors_to: list[int]
    control_to: list[int]
    tcp_to: list[int]
    tensor_bytes: tuple[int, int]  # the smallest and the largest
    links_start_at: float
    tcp_starts_at: float
    counted: tuple[float, float]  # arrivals between these times are reported


class Report(BaseModel):
    tensor_bytes: int = 0
    control_bytes: int = 0
    tcp_bytes: int = 0
    # These two are of the tensors that this host sent, over the whole run.
    delivered_bytes: int = 0
    repair_bytes: int = 0


class _Host:
    def __init__(self, number: int) -> None:
        self._number, self._chance = number, random.Random(number)
        self._report, self._counted = Report(), (0.0, 0.0)

    async def run(self) -> None:
        server = Server(_address(self._number))
        ends = endpoint.Endpoint(str(self._number), server)
        ends.on_message = self._on_message
        await server.start([endpoint.SERVICE])
        await asyncio.start_server(self._receive_tcp, host_address(self._number), _TCP_PORT)
        print("ready", flush=True)
        job = Job.model_validate_json(await asyncio.to_thread(sys.stdin.readline))
        self._counted = job.counted
        links = [ends.open(str(to), _address(to), "auto") for to in job.tensors_to]
        control = [ends.open(str(to), _address(to), "auto") for to in job.control_to]
        senders = asyncio.gather(
            *(self._send_tensors(link, job) for link in links),
            *(self._send_control(link) for link in control),
            *(self._send_tcp(to, job) for to in job.tcp_to),
        )
        await asyncio.to_thread(sys.stdin.read)
        if senders.done():
            senders.result()  # a sender that has failed spoils the figures
        for stats in (link.stats() for link in links):
            self._report.delivered_bytes += stats.delivered_bytes
            self._report.repair_bytes += stats.repair_bytes
        print(self._report.model_dump_json(), flush=True)
        os._exit(0)

    def _is_counted(self) -> bool:
        return self._counted[0] <= time.monotonic() < self._counted[1]

    def _on_message(self, sender: str, message: bytearray, release: Callable[[], None]) -> None:
        if self._is_counted() and len(message) == _CONTROL_BYTES:
            self._report.control_bytes += len(message)
        elif self._is_counted():
            self._report.tensor_bytes += len(message)
        release()

    async def _receive_tcp(self, reader: asyncio.StreamReader, _: asyncio.StreamWriter) -> None:
        while data := await reader.read(_TCP_WRITE_BYTES):
            if self._is_counted():
                self._report.tcp_bytes += len(data)

    async def _send_tensors(self, link: Link, job: Job) -> None:
        # As in a job, a link has carried something small before its first tensor.
        await asyncio.sleep(job.links_start_at - time.monotonic() - self._chance.uniform(0.2, 1))
        await link.send(bytes(_CONTROL_BYTES), Priority.CONTROL)
        await asyncio.sleep(job.links_start_at - time.monotonic())
        pending: deque[asyncio.Future[None]] = deque()
        while True:
            size = self._chance.randint(*job.tensor_bytes)
            pending.append(link.send(bytes(size), Priority.ACTIVATION))
            if len(pending) >= _TENSORS_AHEAD:
                await pending.popleft()

    async def _send_control(self, link: Link) -> None:
        await asyncio.sleep(self._chance.uniform(0, _CONTROL_EVERY_S))
        while True:
            link.send(bytes(_CONTROL_BYTES), Priority.CONTROL)
            await asyncio.sleep(_CONTROL_EVERY_S)

    async def _send_tcp(self, to: int, job: Job) -> None:
        await asyncio.sleep(job.tcp_starts_at - time.monotonic())
        _, writer = await asyncio.open_connection(host_address(to), _TCP_PORT)
        while True:
            writer.write(bytes(_TCP_WRITE_BYTES))
            await writer.drain()


def _address(host: int) -> Address:
    return Address.parse(f"{host_address(host)}:{_LINK_PORT}", insecure=True)


def main(number: int) -> None:
    """Run host NUMBER of an emulated network."""
    asyncio.run(_Host(number).run())


if __name__ == "__main__":
    typer.run(main)

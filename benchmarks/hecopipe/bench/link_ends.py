"""The two ends of a link benchmark, each a process on a host of its own.

Both read one clock, so a message's delivery time is its arrival less the time written in it. Each
end prints "ready", runs until its input closes, and then prints what it saw as JSON.

A system is one of the link's carriers; "resend", which is UDP without repair symbols; or "plain",
a gRPC stream with default settings that is opened again when it breaks.
"""

from __future__ import annotations

import asyncio
import json
import os
import struct
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
import typer

from hecopipe.harq.outgoing import Priority
from hecopipe.link import endpoint
from hecopipe.link.link import Link
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server

_FLOOD_MESSAGE_BYTES = 30_000
_AHEAD_BYTES = 2_000_000
_PAUSE_S = 0.05
_STAMP = struct.Struct("<d")

app = typer.Typer()
# Sends a message, and returns an awaitable that completes when the sender may send the next.
Send = Callable[[bytes], Awaitable[Any]]


@app.command()
def receive(system: str, address: str) -> None:
    """Listen at ADDRESS, and record each message's arrival time, sending time and size."""
    arrivals: list[tuple[float, float, int]] = []

    def note(message: bytes | bytearray) -> None:
        arrivals.append((time.monotonic(), _STAMP.unpack_from(message)[0], len(message)))

    async def take(requests: AsyncIterator[bytes], context: object) -> AsyncIterator[bytes]:
        async for message in requests:
            note(message)
            if len(message) != _FLOOD_MESSAGE_BYTES:
                yield b""

    def on_message(sender: str, message: bytearray, release: Callable[[], None]) -> None:
        note(message)
        release()

    async def serve() -> None:
        if system == "plain":
            plain = grpc.aio.server()
            handlers: dict[str, Any] = {"Take": grpc.stream_stream_rpc_method_handler(take)}
            plain.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler("Plain", handlers)]
            )
            plain.add_insecure_port(address)
            await plain.start()
        else:
            server = Server(Address.parse(address, insecure=True))
            endpoint.Endpoint("receiver", server).on_message = on_message
            await server.start([endpoint.SERVICE])
        await _until_told({"arrivals": arrivals})

    asyncio.run(serve())


@app.command()
def send(system: str, address: str, size: int) -> None:
    """Send messages of SIZE bytes one at a time or, if SIZE is 0, as fast as the link allows."""

    async def run() -> None:
        flood = not size
        hand_over = _plain(address, flood) if system == "plain" else _harq(system, address, flood)
        task = asyncio.create_task(_flood(hand_over) if flood else _one_by_one(hand_over, size))
        await _until_told({})
        task.cancel()

    asyncio.run(run())


def _harq(system: str, address: str, flood: bool) -> Send:
    carrier: Any = "udp" if system == "resend" else system
    where = Address.parse(address, insecure=True)
    link = Link("sender", "receiver", where, carrier, coded=system != "resend")
    return lambda message: link.send(message, Priority.BULK if flood else Priority.ACTIVATION)


def _plain(address: str, flood: bool) -> Send:
    method: Any = grpc.aio.insecure_channel(address).stream_stream("/Plain/Take")
    call, turn = method(wait_for_ready=True), asyncio.Lock()

    async def write(message: bytes) -> None:
        nonlocal call
        async with turn:
            try:
                await call.write(message)
                if not flood:
                    await call.read()
            except (grpc.RpcError, asyncio.InvalidStateError):
                call = method(wait_for_ready=True)

    return lambda message: asyncio.ensure_future(write(message))


async def _flood(hand_over: Send) -> None:
    filler = os.urandom(_FLOOD_MESSAGE_BYTES - _STAMP.size)
    pending: deque[Awaitable[Any]] = deque()
    while True:
        pending.append(hand_over(_STAMP.pack(time.monotonic()) + filler))
        if len(pending) * _FLOOD_MESSAGE_BYTES >= _AHEAD_BYTES:
            await pending.popleft()


async def _one_by_one(hand_over: Send, size: int) -> None:
    filler = os.urandom(size - _STAMP.size)
    while True:
        await hand_over(_STAMP.pack(time.monotonic()) + filler)
        await asyncio.sleep(_PAUSE_S)


async def _until_told(report: dict[str, Any]) -> None:
    print("ready", flush=True)
    before = time.process_time()
    with suppress(OSError):
        await asyncio.to_thread(sys.stdin.read)
    report["core_seconds"] = time.process_time() - before
    print(json.dumps(report), flush=True)
    os._exit(0)


if __name__ == "__main__":
    app()

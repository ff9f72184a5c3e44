"""The sending end of the gRPC carrier: one stream, and dialling a new one."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import grpc

from hecopipe.link.tcp import tune_connections
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.errors import error_from_status
from hecopipe.v1 import link_pb2, link_pb2_grpc

_HANDSHAKE_TIMEOUT_S = 8.0
_RETRYABLE_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)


class Stream:
    """A gRPC stream on its own TCP connection. The future `welcome` holds the handshake's answer:
    None if connecting failed, or an error if the receiver refused the session."""

    def __init__(
        self, address: Address, hello: link_pb2.Hello, on_packet: Callable[[bytes], None]
    ) -> None:
        loop = asyncio.get_running_loop()
        self.welcome: asyncio.Future[link_pb2.Welcome | None] = loop.create_future()
        self._outbox: deque[bytes] = deque()
        self._write_bytes = 1
        self._has_packets = asyncio.Event()
        self._task = loop.create_task(self._run(address, hello, on_packet))
        self._timeout = loop.call_later(_HANDSHAKE_TIMEOUT_S, self.close)

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    def send(self, packets: list[bytes], write_bytes: int) -> int:
        if self.has_ended:
            return 0
        self._write_bytes = write_bytes
        self._outbox.extend(packets)
        self._has_packets.set()
        return sum(map(len, packets))

    def close(self) -> None:
        self._timeout.cancel()
        self._task.cancel()

    async def _run(
        self, address: Address, hello: link_pb2.Hello, on_packet: Callable[[bytes], None]
    ) -> None:
        channel = open_channel(address)
        call = link_pb2_grpc.LinkStub(channel).Connect()
        writer = asyncio.create_task(self._write(call, hello))
        try:
            async for response in call:
                if not self.welcome.done():
                    self._timeout.cancel()
                    tune_connections(address.port)
                    self.welcome.set_result(response.welcome)
                for packet in response.packets:
                    on_packet(packet)
        except grpc.RpcError as error:
            if error.code() not in _RETRYABLE_CODES and not self.welcome.done():
                self.welcome.set_exception(error_from_status(error))
        finally:
            writer.cancel()
            if not self.welcome.done():
                self.welcome.set_result(None)
            await channel.close()

    async def _write(
        self,
        call: grpc.aio.StreamStreamCall[link_pb2.ConnectRequest, link_pb2.ConnectResponse],
        hello: link_pb2.Hello,
    ) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader sees the cause
            await call.write(link_pb2.ConnectRequest(hello=hello))
            while await self._has_packets.wait():
                batch, size = [], 0
                while self._outbox and size < self._write_bytes:
                    batch.append(self._outbox.popleft())
                    size += len(batch[-1])
                if not self._outbox:
                    self._has_packets.clear()
                await call.write(link_pb2.ConnectRequest(packets=batch))


async def dial(
    start: Callable[[], Stream], every_s: float, is_needed: Callable[[], bool]
) -> Stream | None:
    """Start a stream every `every_s`; return the first to connect, or None if none is needed.

    Tries overlap. After an outage TCP waits seconds to repeat a segment or a SYN, so the quickest
    way back is a connection that starts afterwards; yet a slow handshake needs time to finish.
    """
    tries: list[Stream] = []
    try:
        while is_needed():
            tries.append(start())
            next_try = asyncio.ensure_future(asyncio.sleep(every_s))
            while not next_try.done():
                waits = [next_try, *(each.welcome for each in tries)]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
                for each in [each for each in tries if each.welcome.done()]:
                    tries.remove(each)
                    if each.welcome.result() is not None:
                        next_try.cancel()
                        return each
        return None
    finally:
        for each in tries:
            each.close()

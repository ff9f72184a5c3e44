"""A service's end of all its links. Messages cross as numbered, checksummed chunks."""

from __future__ import annotations

import asyncio
import time
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable

import grpc

from hecopipe.errors import HecopipeError, PeerError
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.status import LinkStats
from hecopipe.v1 import link_pb2, link_pb2_grpc

SERVICE = "hecopipe.v1.Link"
_CHUNK_BYTES = 1 << 18
_QUEUE_BYTES = 16 << 20

# Sender, message, and what to call once the message no longer takes up room.
OnMessage = Callable[[str, bytes, Callable[[], None]], None]


class Link:
    def __init__(self, endpoint: Endpoint, peer: str, address: Address) -> None:
        self._endpoint, self._peer = endpoint, peer
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting: deque[tuple[int, float, asyncio.Future[None]]] = deque()
        self._waited_s = 0.0
        self._task = asyncio.create_task(self._run(address))

    @property
    def is_full(self) -> bool:
        return sum(size for size, _, _ in tuple(self._waiting)) > _QUEUE_BYTES

    def send(self, message: bytes, priority: int) -> asyncio.Future[None]:
        delivered = asyncio.get_running_loop().create_future()
        self._waiting.append((len(message), time.monotonic(), delivered))
        self._unsent.put_nowait(message)
        return delivered

    def stats(self) -> LinkStats:
        return LinkStats(self._peer, "grpc", len(self._waiting), queue_message_s=self._waited_s)

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, address: Address) -> None:
        async with open_channel(address) as channel:
            try:
                async for _ in link_pb2_grpc.LinkStub(channel).Connect(self._chunks()):
                    _, since, delivered = self._waiting.popleft()
                    self._waited_s += time.monotonic() - since
                    if not delivered.done():
                        delivered.set_result(None)
            except grpc.RpcError:
                for _, _, delivered in self._waiting:
                    delivered.set_exception(HecopipeError(f"the link to {self._peer} broke"))

    async def _chunks(self) -> AsyncIterator[link_pb2.ConnectRequest]:
        sequence = 0
        while True:
            message = await self._unsent.get()
            for offset in range(0, len(message), _CHUNK_BYTES):
                data = message[offset : offset + _CHUNK_BYTES]
                self._endpoint.wire_bytes += len(data)
                yield link_pb2.ConnectRequest(
                    sender=self._endpoint.name,
                    sequence=sequence,
                    data=data,
                    crc32=zlib.crc32(data),
                    last=offset + _CHUNK_BYTES >= len(message),
                )
                sequence += 1


class Endpoint:
    def __init__(self, name: str, server: Server) -> None:
        self.name = name
        self.on_message: OnMessage | None = None
        self.wire_bytes = 0
        link_pb2_grpc.add_LinkServicer_to_server(self, server.grpc)

    def open(self, peer: str, address: Address, carrier: str) -> Link:
        return Link(self, peer, address)

    async def Connect(
        self, requests: AsyncIterator[link_pb2.ConnectRequest], context: Context
    ) -> AsyncIterator[link_pb2.ConnectResponse]:
        async with answering(context):
            sequence, chunks = 0, []
            async for chunk in requests:
                if chunk.sequence != sequence or zlib.crc32(chunk.data) != chunk.crc32:
                    raise PeerError(f"chunk {sequence} is missing or damaged")
                sequence += 1
                chunks.append(chunk.data)
                if chunk.last:
                    if self.on_message:
                        self.on_message(chunk.sender, b"".join(chunks), lambda: None)
                    chunks = []
                    yield link_pb2.ConnectResponse()

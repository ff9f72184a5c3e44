"""As much of grpc.aio as the services use, in memory. Messages are still serialized."""

import asyncio
import socket
from collections import Counter
from contextlib import suppress
from functools import partial, partialmethod
from itertools import count
from types import SimpleNamespace

import grpc

from hecopipe.core.tasks import Notifier
from support.virtual.loop import current_process

DELAY_S = 0.002
_KEEPALIVE_S = 30.0
_END = object()


def _error(code, details=""):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class _IdleSocket(socket.socket):
    def getsockname(self):
        return self.where


class Network:
    def __init__(self):
        self.cuts = Counter()  # by pair of names, as a frozenset
        self.servers, self._calls = {}, {}  # the calls are keys, so that they keep their order
        self._ports = count(10_000)

    def bind_udp(self, _family, where):
        """Return a socket that gets no datagram, with a port that is the same in every run."""
        idle = _IdleSocket(type=socket.SOCK_DGRAM)
        idle.where = where[0], where[1] or next(self._ports)
        return idle

    def server(self, **_):
        return _Server(self.servers)

    def channel(self, target, **_):
        return _Channel(partial(_Call, self, int(target.rpartition(":")[2])))

    async def open_connection(self, host, port):
        server = self.servers.get(port)
        while server and self.is_cut(current_process.get(), server.process):
            await asyncio.sleep(0.1)
        if server is None or server.process.is_dead:
            raise ConnectionRefusedError
        return None, SimpleNamespace(close=lambda: None)

    def is_cut(self, one, other):
        return one is not None and frozenset((one.name, other.name)) in self.cuts

    def heal(self, cuts):
        self.cuts -= cuts
        for call in self._calls:
            call.changed.notify()

    def reset_connections_of(self, process):
        for call in [call for call in self._calls if process in call.ends]:
            call.reset()


class _Server:
    def __init__(self, servers):
        self.process, self._servers, self._handlers = current_process.get(), servers, []

    def add_generic_rpc_handlers(self, handlers):
        self._handlers += handlers

    def add_registered_method_handlers(self, *_):
        pass  # the generated code adds each service in both ways

    def add_insecure_port(self, address):
        self._port = int(address.rpartition(":")[2])

    async def start(self):
        self._servers[self._port] = self

    async def stop(self, grace):
        if self._servers.get(self._port) is self:
            del self._servers[self._port]

    def handler(self, method):
        details = SimpleNamespace(method=method)
        return next(filter(None, (each.service(details) for each in self._handlers)))


class _Channel:
    def __init__(self, begin):
        self._begin, self._calls = begin, []

    def _method(self, kind, path, request_serializer, response_deserializer, **_):
        def call(*request):
            self._calls.append(self._begin(path, request_serializer, response_deserializer))
            for each in request:
                self._calls[-1].send(each)
            return self._calls[-1]

        async def unary(request, timeout=None, compression=None):
            one = call(request)
            timer = asyncio.get_running_loop().call_later(
                timeout or 1e9, one.reset, grpc.StatusCode.DEADLINE_EXCEEDED
            )
            try:
                return await anext(one)
            finally:
                timer.cancel()
                one.reset()
                self._calls.remove(one)

        return unary if kind == "unary" else call

    unary_unary = partialmethod(_method, "unary")
    unary_stream = stream_unary = stream_stream = partialmethod(_method, "stream")

    async def close(self):
        for call in self._calls:
            call.reset()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()


class _Call:
    """To the client it is the call, and to the server's handler it is the context."""

    def __init__(self, network, port, path, serialize, deserialize):
        self._network, self._serialize, self._deserialize = network, serialize, deserialize
        self._up, self._down, self._task = asyncio.Queue(), asyncio.Queue(), None
        self.changed = Notifier()  # a cut or the call has ended
        server = network.servers.get(port)
        self.ends = current_process.get(), server and server.process
        if server is None or server.process.is_dead:
            self.reset(details="connection refused")
        else:
            network._calls[self] = None
            self._task = server.process.start(self._serve(server.handler(path)))

    def send(self, request):
        self._put(self._up, self._serialize(request))

    async def write(self, request):
        self.send(request)
        await asyncio.sleep(0)

    def reset(self, code=grpc.StatusCode.UNAVAILABLE, details="connection reset"):
        self._network._calls.pop(self, None)
        self.changed.notify()
        self._down.put_nowait((0, _error(code, details)))
        if self._task:
            self._task.cancel()

    def __aiter__(self):
        return self

    async def __anext__(self):
        return self._deserialize(await self._get(self._down))

    def _put(self, queue, item):
        queue.put_nowait((asyncio.get_running_loop().time() + DELAY_S, item))

    async def _get(self, queue):
        due, item = await queue.get()
        loop = asyncio.get_running_loop()
        await asyncio.sleep(max(0, due - loop.time()))
        while due and self._network.is_cut(*self.ends):
            if self not in self._network._calls or loop.time() > due + _KEEPALIVE_S:
                self.reset()
                raise _error(grpc.StatusCode.UNAVAILABLE, "no answer")
            timer = loop.call_at(due + _KEEPALIVE_S + DELAY_S, self.changed.notify)
            await self.changed.wait()
            timer.cancel()
        if item is _END:
            raise StopAsyncIteration
        if isinstance(item, Exception):
            raise item
        return item

    async def _serve(self, handler):
        async def write(response):
            self._put(self._down, handler.response_serializer(response))

        async def abort(code, details):
            self._put(self._down, _error(code, details))
            raise grpc.aio.AbortError

        async def requests():
            while True:
                yield handler.request_deserializer(await self._get(self._up))

        kinds = "unary_unary", "unary_stream", "stream_unary", "stream_stream"
        method = next(filter(None, (getattr(handler, kind) for kind in kinds)))
        stream = requests()
        with suppress(grpc.aio.AbortError, grpc.RpcError):
            given = stream if handler.request_streaming else await anext(stream)
            if response := await method(given, SimpleNamespace(write=write, abort=abort)):
                await write(response)
            self._put(self._down, _END)

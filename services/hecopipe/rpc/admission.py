"""Admitting only a paired cluster's current members, also on connections that are already open."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc

from hecopipe.rpc.certs import Certs, fingerprint_of
from hecopipe.rpc.errors import Context

_POLL_S = 0.1
_KINDS = "unary_unary", "unary_stream", "stream_unary", "stream_stream"


def peer_fingerprint(context: Context) -> str:
    return fingerprint_of(next(iter(context.auth_context().get("x509_pem_cert", ())), b""))


class Admission(grpc.aio.ServerInterceptor):
    """TLS refuses a revoked device's new connections. This ends its calls on the old ones."""

    def __init__(self, certs: Certs) -> None:
        self._certs, self._calls = certs, dict[asyncio.Task[Any], str]()
        self.on_revoked: list[Callable[[str], None]] = []  # each gets the member's name

    def name_of(self, context: Context) -> str:
        return self._members.get(peer_fingerprint(context), "")

    async def run(self) -> NoReturn:
        known = self._members
        while True:
            await asyncio.sleep(_POLL_S)
            before, known = known, self._members
            for task in [task for task, peer in self._calls.items() if peer not in known]:
                del self._calls[task]
                task.cancel()
            for name in (name for peer, name in before.items() if peer not in known):
                for callback in self.on_revoked:
                    callback(name)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        kind = next(kind for kind in _KINDS if getattr(handler, kind))
        return handler._replace(**{kind: self._guarded(getattr(handler, kind))})

    @property
    def _members(self) -> dict[str, str]:
        return self._certs.current().members or {}

    def _guarded(self, method: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        async def answer(request: Any, context: Context) -> Any:
            if not inspect.isasyncgenfunction(method):
                return await method(request, context)
            async for response in method(request, context):
                await context.write(response)
            return None

        async def guarded(request: Any, context: Context) -> Any:
            task, peer = asyncio.current_task(), peer_fingerprint(context)
            assert task is not None
            if peer in self._members:
                self._calls[task] = peer
                try:
                    response = await answer(request, context)
                    if peer in self._members:
                        return response
                except asyncio.CancelledError:
                    if task in self._calls:
                        raise
                finally:
                    self._calls.pop(task, None)
            return await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this device was revoked")

        return guarded

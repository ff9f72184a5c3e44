"""The API's routes, as an ASGI application."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from hecopipe.api import requests
from hecopipe.api.errors import ApiError
from hecopipe.api.responses import Json, Reply
from hecopipe.client.calls import ModelCall
from hecopipe.client.model import Model, Token
from hecopipe.core.tasks import run_guarded
from hecopipe.pipeline.decoding import MAX_REQUESTS
from hecopipe.rpc.address import Address
from hecopipe.rpc.quota import Quota

MAX_BODY_BYTES = 2 << 20
_BODY_TIMEOUT_S = 60.0

Handler = Callable[[Request], Awaitable[Response]]


class Api:
    def __init__(self, models: Mapping[str, Model], aliases: Mapping[str, str], key: str) -> None:
        """Without a `key`, only programs on this machine are answered, and no web page."""
        self._models, self._aliases, self._key = models, aliases, key
        self._created = int(time.time())
        self._requests = Quota(MAX_REQUESTS, "requests")
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, "request")

    def app(self) -> Starlette:
        guarded: dict[tuple[str, str], Handler] = {
            ("GET", "/v1/models"): self._list_models,
            ("GET", "/v1/models/{name:path}"): self._get_model,
            ("POST", "/v1/chat/completions"): partial(self._complete, requests.ChatRequest),
            ("POST", "/v1/completions"): partial(self._complete, requests.CompletionRequest),
        }
        routes = [
            Route(path, partial(self._guard, handler), methods=[method])
            for (method, path), handler in guarded.items()
        ]
        routes.append(Route("/health", lambda _: _json({"status": "ok"})))
        return Starlette(routes=routes, exception_handlers={HTTPException: _refuse_route})

    async def _guard(self, handler: Handler, request: Request) -> Response:
        try:
            self._authorize(request)
            return await handler(request)
        except Exception as error:
            return _error(error)

    def _authorize(self, request: Request) -> None:
        if self._key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode(), self._key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            return
        # A page can reach loopback from the user's browser, also under a DNS name of its own.
        host = ""
        with suppress(ValueError):
            host = request.url.hostname or ""
        if "origin" in request.headers or not Address(host, 0).is_loopback:
            raise ApiError(403, "web pages and other host names need a server with an --api-key")

    async def _list_models(self, _: Request) -> Response:
        return _json({"object": "list", "data": list(map(self._describe, self._models))})

    async def _get_model(self, request: Request) -> Response:
        return _json(self._describe(self._find(request.path_params["name"])))

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "hecopipe"}

    def _find(self, asked: str) -> str:
        if (name := self._aliases.get(asked, asked)) in self._models:
            return name
        problem = f"there is no model {asked[:100]!r}: use {' or '.join(map(repr, self._models))}"
        raise ApiError(404, problem, "model_not_found", "model")

    async def _complete(self, kind: type[requests.Request], request: Request) -> Response:
        asked = kind.model_validate_json(await _read_body(request))
        name = self._find(asked.model)
        call = self._models[name].request(asked.spec())
        return _Deferred(partial(self._answer, asked.stream, Reply(asked, name), call))

    async def _answer(
        self, streams: bool, reply: Reply, call: ModelCall[Token], respond: Respond
    ) -> None:
        async def tokens() -> AsyncIterator[Token]:
            token: Token | None = first
            while token:
                yield token
                token = await next_token()

        def next_token() -> Awaitable[Token | None]:
            return asyncio.get_running_loop().run_in_executor(self._threads, next, call, None)

        try:
            with closing(call):
                async with self._requests.taken():
                    first = await next_token()  # so that a refusal still gets its status
                    if streams:
                        return await respond(_events(reply.chunks(tokens())))
                    response = _json(reply.whole([each async for each in tokens()]))
        except Exception as error:
            response = _error(error)
        return await respond(response)


Respond = Callable[[Response], Awaitable[None]]


class _Deferred(Response):
    """Runs work that makes the real response, and cancels that work if the client leaves."""

    def __init__(self, work: Callable[[Respond], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(response: Response) -> None:
            if isinstance(response, StreamingResponse):
                return await response.stream_response(send)
            return await response(scope, receive, send)

        async def until_gone() -> NoReturn:
            while (await receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        with suppress(ClientDisconnect):
            await run_guarded(self._work(respond), until_gone())


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"a request may have up to {MAX_BODY_BYTES:,} bytes")

    async def read() -> bytes:
        body = bytearray()
        async for piece in request.stream():
            if len(body) + len(piece) > MAX_BODY_BYTES:
                raise too_large
            body += piece
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), _BODY_TIMEOUT_S)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(408, "the request's body did not arrive") from None


def _events(chunks: AsyncIterator[Json]) -> Response:
    async def lines() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:
            yield f"data: {json.dumps(ApiError.of(error).body())}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(
        lines(), headers={"Cache-Control": "no-store"}, media_type="text/event-stream"
    )


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _error(error: Exception) -> Response:
    refusal = ApiError.of(error)
    return _json(refusal.body(), refusal.status)


def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _error(ApiError(error.status_code, f"there is no {request.method} at this path"))

"""Running the API on uvicorn."""

from __future__ import annotations

import socket

import uvicorn
from starlette.applications import Starlette

from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address

MIN_KEY_CHARACTERS = 8
_MAX_CONNECTIONS, _SHUTDOWN_S = 512, 5


def bind(listen: str, key: str) -> tuple[socket.socket, Address]:
    """Take the address now, so that a port in use is reported before a model is loaded."""
    address = Address.parse(listen, insecure=True)
    if not (key or address.is_loopback):
        raise InputError(
            f"{address} is not a loopback address: set HECOPIPE_API_KEY, or give --api-key"
        )
    if key and not (len(key) >= MIN_KEY_CHARACTERS and key.isascii() and key.split() == [key]):
        raise InputError(
            f"an API key needs {MIN_KEY_CHARACTERS} or more ASCII characters, and no spaces"
        )
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        problem = f"cannot listen on {address} ({error.strerror})"
        raise InputError(f"{problem}: choose another --listen") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, Address(address.host, listener.getsockname()[1])


def run(app: Starlette, listener: socket.socket) -> None:
    """Serve until a signal comes, which is then raised again."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_S,
    )
    uvicorn.Server(config).run([listener])

"""Expected errors across an RPC: to a status code on one side, and back on the other."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from hecopipe.core.errors import (
    HecopipeError,
    InputError,
    LimitError,
    PeerError,
    RetryableError,
    describe,
)

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# gRPC escapes a byte to three, and past 8 kB may put an error of its own in the status's place.
_MAX_DETAIL_BYTES = 2400


class NotFoundError(InputError):
    """The job, file or model that a call names does not exist."""


_CODES: dict[type[HecopipeError], grpc.StatusCode] = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RetryableError: grpc.StatusCode.ABORTED,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    PeerError: grpc.StatusCode.DATA_LOSS,
    HecopipeError: grpc.StatusCode.FAILED_PRECONDITION,
}


@asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    """Turn any exception of an RPC handler into a status code and a message."""
    try:
        yield
    except Exception as error:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
        if code is None:
            log.exception("unexpected error")
        details = describe(error).encode(errors="replace")[:_MAX_DETAIL_BYTES]
        await context.abort(code or grpc.StatusCode.INTERNAL, details.decode(errors="ignore"))


def error_from_status(error: grpc.RpcError, prefix: str = "") -> HecopipeError:
    kind = next((kind for kind, code in _CODES.items() if code == error.code()), HecopipeError)
    return kind(f"{prefix}{error.details()}")

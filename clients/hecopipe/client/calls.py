"""A streaming call to a served model, which loads the model again if it was unloaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from hecopipe.core.errors import HecopipeError
from hecopipe.rpc import retry
from hecopipe.rpc.errors import NotFoundError, error_from_status

T = TypeVar("T")


class ModelCall(Iterator[T]):
    """Yields the converted responses. The call begins when the first is asked for."""

    def __init__(
        self, start: Callable[[], Any], reload: Callable[[], object], convert: Callable[[Any], T]
    ) -> None:
        self._start, self._reload, self._convert = start, reload, convert
        self._stream: Any = None
        self._may_reload, self._is_closed = True, False

    def __next__(self) -> T:
        while not self._is_closed:
            self._stream = self._stream or self._start()
            try:
                with rpc_errors():
                    if not self._is_closed:
                        response, self._may_reload = next(self._stream), False
                        return self._convert(response)
            except NotFoundError:
                if not self._may_reload:
                    raise
                self._stream, self._may_reload = None, False
                self._reload()
        self.close()
        raise StopIteration

    def close(self) -> None:
        """End the call, which frees its cache. Another thread may be waiting for a response."""
        self._is_closed = True
        if stream := self._stream:
            stream.cancel()


@contextmanager
def rpc_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if retry.is_broken(error):
            raise HecopipeError("lost the scheduler: try again once it is back") from None
        raise error_from_status(error) from None

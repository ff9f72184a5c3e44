"""A bound on how many calls of some kind a service has open."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hecopipe.core.errors import LimitError


class Quota:
    def __init__(self, limit: int, what: str) -> None:
        self._limit, self._what, self._open = limit, what, 0

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        if self._open >= self._limit:
            raise LimitError(f"it has {self._limit:,} {self._what} already: try again later")
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

"""Running coroutines together without leaving any behind. Python 3.10 has no TaskGroup."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """As gather, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def unless(work: Awaitable[T], *guards: Awaitable[Any]) -> T:
    """The result of `work`, unless one of the guards, which only ever raise, ends first."""
    main = asyncio.ensure_future(work)
    tasks = [main, *map(asyncio.ensure_future, guards)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)  # so that they have cleaned up before anything else begins
    errors = {task: task.exception() for task in tasks if not task.cancelled()}
    for task in filter(done.__contains__, tasks):
        if error := errors.get(task):
            raise error
    return main.result()


class Alarm:
    """The first error that callbacks report, for a coroutine to raise."""

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._has_rung = asyncio.Event()

    def ring(self, error: BaseException) -> None:
        self._error = self._error or error
        self._has_rung.set()

    def ring_if_failed(self, done: asyncio.Future[Any]) -> None:
        if not done.cancelled() and (error := done.exception()):
            self.ring(error)

    def check(self) -> None:
        if self._error:
            raise self._error

    async def wait(self) -> None:
        await self._has_rung.wait()
        self.check()

"""Running coroutines together without leaving any behind. Python 3.10 has no TaskGroup."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `work` like `asyncio.gather`, but cancel the rest at the first failure."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def run_guarded(work: Awaitable[T], *guards: Awaitable[Any]) -> T:
    """Return the result of `work`, or cancel it if a guard raises first. Guards never return."""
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


class Notifier:
    """A condition variable that callbacks can notify. asyncio's needs a coroutine for that."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.wait()


class FailureSignal:
    """Keeps the first error that a callback reports, so that a coroutine can raise it."""

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._is_set = asyncio.Event()

    def set(self, error: BaseException) -> None:
        self._error = self._error or error
        self._is_set.set()

    def set_if_failed(self, done: asyncio.Future[Any]) -> None:
        if not done.cancelled() and (error := done.exception()):
            self.set(error)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background. If it raises, the signal is set."""
        task = asyncio.create_task(work)
        task.add_done_callback(self.set_if_failed)
        return task

    def check(self) -> None:
        if self._error:
            raise self._error

    async def wait(self) -> None:
        await self._is_set.wait()
        self.check()

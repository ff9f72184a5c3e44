"""A thread on which a service does what is too heavy for its event loop."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from hecopipe.core.errors import HecopipeError, describe

log = logging.getLogger(__name__)
T = TypeVar("T")


class ComputeThread:
    """Runs tasks in order, on a daemon thread so that a long one never delays the service's exit.

    While no task is queued, it calls `background` again and again until that returns False."""

    def __init__(self, background: Callable[[], bool] = lambda: False) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._background = background
        self._failure: Future[HecopipeError] = Future()
        self._failure.set_running_or_notify_cancel()  # so that no waiter can cancel it
        threading.Thread(target=self._run, name="compute", daemon=True).start()

    async def failure(self) -> HecopipeError:
        """Wait until the thread dies, as after a CUDA error, and return why. Restart to recover."""
        return await asyncio.wrap_future(self._failure)

    def post(self, task: Callable[[], object]) -> None:
        """Queue a task without waiting for it. If it raises, the thread dies."""
        self._tasks.put(task)

    async def call(self, task: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(task))

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)

        self.post(run)
        return future

    def _run(self) -> None:
        try:
            while True:
                if not self._tasks.empty() or not self._background():
                    self._tasks.get()()
        except BaseException as error:
            log.error("the compute thread has died", exc_info=error)
            cause = f"the compute thread has died ({describe(error)}): start the service again"
            self._failure.set_result(HecopipeError(cause))

"""An event loop that never waits, and on which the callbacks of one service can be paused."""

import asyncio
import contextvars
import selectors
from collections import deque

from hecopipe.core.threads import ComputeThread

OPERATION_S = 0.05  # what each pass or update takes

current_process = contextvars.ContextVar("current_process", default=None)


class Killed(BaseException):
    """Unwinds the code that was running when its process died."""


class Process:
    """All the callbacks that descend from one service's start. A dead one is paused for ever."""

    def __init__(self, name, slowness=1):
        self.slowness = slowness  # how many times as long its operations take
        self.name, self.is_paused, self.is_dead, self.parked = name, False, False, []
        self.main = None  # the task that serves
        self.context = contextvars.copy_context()
        self.context.run(current_process.set, self)

    @property
    def has_ended(self):
        return self.is_dead or self.main.done()

    def start(self, coroutine):
        return self.context.copy().run(asyncio.get_event_loop().create_task, coroutine)

    def resume(self):
        self.is_paused = False
        asyncio.get_event_loop()._ready.extend(self.parked)
        self.parked = []


def run_unless_paused(handle, run=asyncio.Handle._run):
    """Stands in for `asyncio.Handle._run`."""
    if (process := handle._context.get(current_process)) and process.is_paused:
        process.parked.append(handle)
    else:
        run(handle)


class _Clock(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "everything is waiting, and no timer is set"
        self.now += max(timeout, 1e-6)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)
        self.tasks = []  # or a dead process's would be collected, which runs their cleanup

    def time(self):
        return self._clock.now

    def create_task(self, coroutine, **options):
        self.tasks.append(super().create_task(coroutine, **options))
        return self.tasks[-1]

    def run_in_executor(self, executor, function, *arguments):
        def run():
            try:
                result = function(*arguments)
                done.cancelled() or done.set_result(result)
            except Killed:
                pass
            except Exception as error:
                done.cancelled() or done.set_exception(error)

        done = self.create_future()
        self.call_soon(run)
        return done


class VirtualCompute(ComputeThread):
    """Runs a compute thread's work on the loop, with a pause for each background operation."""

    def __init__(self, background=lambda: False):
        self._queue, self._posted = deque(), asyncio.Event()
        self._task = asyncio.create_task(self._work(background))

    def post(self, task):
        self._queue.append(task)
        self._posted.set()

    async def failure(self):
        await asyncio.shield(self._task)

    async def _work(self, background):
        while True:
            if self._queue:
                self._queue.popleft()()
            elif background():
                await asyncio.sleep(OPERATION_S * current_process.get().slowness)
            else:
                self._posted.clear()
                await self._posted.wait()

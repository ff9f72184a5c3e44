"""How long the compute thread's operations take, by which the scheduler tells stuck from slow."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class ComputeWatchdog:
    def __init__(self) -> None:
        self.has_trained = False
        self._long_since: list[float] = []
        self._job: object = None
        self._longest_s = 0.0
        self._since: float | None = None

    def take_on(self, job: object) -> None:
        """What was learnt under one plan holds for the job's next."""
        if job != self._job:
            self._job, self._longest_s, self.has_trained = job, 0.0, False

    @property
    def longest_s(self) -> float:
        """0 until a whole step has shown it."""
        return self._longest_s if self.has_trained else 0.0

    @property
    def busy_s(self) -> float:
        """Any thread may ask."""
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    @contextmanager
    def operation(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        finally:
            self.tick()
            self._since = None

    def tick(self) -> None:
        """A long operation is getting on."""
        # One stall must not excuse the next.
        most_s = 2 * self._longest_s if self.has_trained else math.inf
        self._longest_s = max(self._longest_s, min(self.busy_s, most_s))
        self._since = time.monotonic()

    @property
    def chore_s(self) -> float:
        now = time.monotonic()
        return now - min(self._long_since.copy(), default=now)

    def run_long(self, work: Callable[[], T]) -> T:
        """On any thread: loading, measuring or saving, whose time nothing foretells."""
        self._long_since.append(started := time.monotonic())
        try:
            return work()
        finally:
            self._long_since.remove(started)

"""Timing of the compute thread's operations, by which the scheduler tells stuck from slow."""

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

    def set_job(self, job: object) -> None:
        """Forget the timings if `job` is a new one. They carry over between the plans of a job."""
        if job != self._job:
            self._job, self._longest_s, self.has_trained = job, 0.0, False

    @property
    def longest_s(self) -> float:
        """The duration of the job's longest operation, or 0 until it has trained a whole step."""
        return self._longest_s if self.has_trained else 0.0

    @property
    def busy_s(self) -> float:
        """The time spent in the current operation, or 0 when idle. Safe to read on any thread."""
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
        """Record progress within an operation, which restarts `busy_s`."""
        # Grow slowly, or one stall would raise the threshold for detecting the next.
        max_s = 2 * self._longest_s if self.has_trained else math.inf
        self._longest_s = max(self._longest_s, min(self.busy_s, max_s))
        self._since = time.monotonic()

    @property
    def long_operation_s(self) -> float:
        now = time.monotonic()
        return now - min(self._long_since.copy(), default=now)

    def run_long(self, work: Callable[[], T]) -> T:
        """Run a load, measurement or save on any thread, timed apart as it has no usual length."""
        self._long_since.append(started := time.monotonic())
        try:
            return work()
        finally:
            self._long_since.remove(started)

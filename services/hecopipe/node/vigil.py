"""How long the compute thread's operations take, by which the scheduler tells stuck from slow."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Vigil:
    def __init__(self) -> None:
        self.has_trained = False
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
        self._longest_s, self._since = max(self._longest_s, self.busy_s), time.monotonic()

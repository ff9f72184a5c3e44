"""Fencing: a node obeys one scheduler process, and never again one that another has replaced."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hecopipe.core.errors import InputError, RetryableError, describe
from hecopipe.core.tasks import Notifier
from hecopipe.storage.stored import read_versioned, write_versioned

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAX_REMEMBERED = 64


@dataclass(frozen=True)
class _Followed:
    schedulers: tuple[int, ...] = ()  # oldest first


class Fence:
    def __init__(self, state: Path, scheduler_address: str) -> None:
        """Each address has its own history, so that a node can move between live clusters."""
        name = hashlib.sha256(scheduler_address.encode()).hexdigest()[:16]
        self._path, self._followed = state / "fences" / f"{name}.json", _Followed()
        with suppress(OSError, InputError):  # the next heartbeat starts a new history
            self._followed = read_versioned(self._path, FORMAT_VERSION, _Followed)
        self._current, self._answered = 0, Notifier()

    async def follow(self, scheduler: int) -> bool:
        """Follow the scheduler that has answered a heartbeat. Return False if it was replaced."""
        known = self._followed.schedulers
        if scheduler in known[:-1]:
            return False
        if scheduler not in known:
            self._followed = _Followed((*known, scheduler)[-_MAX_REMEMBERED:])
            await asyncio.to_thread(self._write)
        self._current = scheduler
        self._answered.notify()
        return True

    async def check(self, scheduler: int) -> None:
        """Raise unless this node follows that scheduler."""
        if scheduler != self._current and scheduler not in self._followed.schedulers[:-1]:
            await self._answered.wait()  # its call may have overtaken its answer to a heartbeat
        if scheduler != self._current:
            raise RetryableError("this node follows another scheduler")

    def _write(self) -> None:
        try:
            self._path.parent.mkdir(exist_ok=True)
            write_versioned(self._path, FORMAT_VERSION, self._followed)
        except OSError as error:
            log.warning("cannot store which scheduler this node follows: %s", describe(error))

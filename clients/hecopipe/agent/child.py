"""A scheduler or a node that the agent keeps running."""

from __future__ import annotations

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from hecopipe.client.service import STOP_TIMEOUT_S, spawn
from hecopipe.core.errors import InputError

log = logging.getLogger(__name__)

_POLL_S = 0.1
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.5, 30.0


class Child:
    """Runs the command that `wanted` returns, if any, and starts again when that changes."""

    def __init__(self, name: str, wanted: Callable[[], Sequence[str]]) -> None:
        self._name, self._wanted = name, wanted
        self._process: subprocess.Popen[bytes] | None = None
        self._is_leaving = False

    async def run(self) -> NoReturn:
        pause_s = _FIRST_PAUSE_S
        while True:
            while self._is_leaving or not (arguments := self._wanted()):
                await asyncio.sleep(_POLL_S)
            started, status = time.monotonic(), await self._run_once(arguments)
            if status == InputError.exit_status:
                raise InputError(f"the {self._name} cannot start: the line above says why")
            if status is not None and not self._is_leaving:
                log.warning("the %s ended with status %d, and is started again", self._name, status)
                has_worked = time.monotonic() - started > _MAX_PAUSE_S
                pause_s = _FIRST_PAUSE_S if has_worked else min(2 * pause_s, _MAX_PAUSE_S)
                await asyncio.sleep(pause_s)

    async def wind_down(self) -> None:
        """Let the service save its work and end."""
        self._is_leaving = True
        if process := self._process:
            process.terminate()
            while process.poll() is None:
                await asyncio.sleep(_POLL_S)

    async def _run_once(self, arguments: Sequence[str]) -> int | None:
        """Return the exit status, or None if the process was ended since it is not wanted."""
        command = sys.executable, "-m", "hecopipe.cli", *arguments
        process = self._process = spawn(command, subprocess.DEVNULL)
        try:
            while process.poll() is None and self._wanted() == arguments:
                await asyncio.sleep(_POLL_S)
            return process.poll()
        finally:
            assert process.stdin is not None
            process.stdin.close()
            kill_at = time.monotonic() + STOP_TIMEOUT_S
            while process.poll() is None and time.monotonic() < kill_at:
                await asyncio.sleep(_POLL_S)
            process.kill()
            process.wait()

"""A service as a process: its log, its signals and its exit."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, Protocol

from hecopipe.cli.logs import LogFormat, start_logging
from hecopipe.cli.terminal import report_error
from hecopipe.core.errors import HecopipeError
from hecopipe.model.library import configure_libraries, keep_downloads_in
from hecopipe.rpc.address import Address
from hecopipe.storage.scratch import own_scratch

_ORPHAN_GRACE_S = 4.0


class Service(Protocol):
    async def run(self, on_listening: Callable[[Address], None]) -> None: ...

    async def wind_down(self) -> None:
        """Save what would be lost, while still serving."""


def serve(
    make_service: Callable[[], Service],
    state: Path,
    log_format: LogFormat,
    *,
    exit_with_parent: bool,
) -> NoReturn:
    configure_libraries()
    keep_downloads_in(state / "hub")
    tempfile.tempdir = str(own_scratch(state))
    start_logging(log_format)
    # The compute thread runs Python too. By default it would hold the loop up for 5 ms at a time.
    sys.setswitchinterval(0.0005)

    async def run() -> NoReturn:
        status, loop = 0, asyncio.get_running_loop()
        try:
            service = make_service()
            task = asyncio.create_task(service.run(_announce))
            winding: list[asyncio.Task[None]] = []

            def on_signal() -> None:
                """A second one does not wait."""
                if winding:
                    task.cancel()
                else:
                    winding.append(asyncio.create_task(service.wind_down()))
                    winding[0].add_done_callback(lambda _: task.cancel())

            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, on_signal)
            if exit_with_parent:
                end = partial(loop.call_soon_threadsafe, task.cancel)
                threading.Thread(target=_when_input_closes, args=[end], daemon=True).start()
            with suppress(asyncio.CancelledError):
                await task
        except HecopipeError as error:
            status = report_error(error)
        # The compute thread may be deep in torch, where an orderly exit would wait or crash.
        shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)
        os._exit(status)

    asyncio.run(run())


def _announce(address: Address) -> None:
    print(f"listening on {address}", flush=True)


def _when_input_closes(end: Callable[[], object]) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    end()
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)

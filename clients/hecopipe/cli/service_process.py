"""The process around a scheduler or node: its logging, signal handling and exit."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import NoReturn, Protocol

from hecopipe.cli.terminal import printable, report_error
from hecopipe.core.errors import HecopipeError
from hecopipe.model.library import configure_libraries, keep_downloads_in
from hecopipe.rpc.address import Address
from hecopipe.storage.scratch import create_scratch

_ORPHAN_GRACE_S = 4.0


class Service(Protocol):
    async def run(self, on_listening: Callable[[Address], None]) -> None: ...

    async def wind_down(self) -> None:
        """Save unsaved training state before shutdown, while still serving requests."""


def serve(
    make_service: Callable[[], Service], state: Path, log_format: str, *, exit_with_parent: bool
) -> NoReturn:
    configure_libraries()
    keep_downloads_in(state / "hub")
    tempfile.tempdir = str(create_scratch(state))
    _start_logging(log_format)
    # By default the compute thread could keep the GIL from the event loop for 5 ms at a time.
    sys.setswitchinterval(0.0005)

    async def run() -> NoReturn:
        status, loop = 0, asyncio.get_running_loop()
        try:
            service = make_service()
            task = asyncio.create_task(service.run(_announce))
            shutdown: list[asyncio.Task[None]] = []

            def on_signal() -> None:
                """Shut down gracefully on the first signal, and at once on the second."""
                if shutdown:
                    task.cancel()
                else:
                    shutdown.append(asyncio.create_task(service.wind_down()))
                    shutdown[0].add_done_callback(lambda _: task.cancel())

            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, on_signal)
            if exit_with_parent:
                end = partial(loop.call_soon_threadsafe, task.cancel)
                threading.Thread(target=_end_on_stdin_eof, args=[end], daemon=True).start()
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


def _end_on_stdin_eof(end: Callable[[], object]) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    end()
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escape control characters, so that a peer's name cannot forge a line of the log."""
        return printable(super().formatMessage(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        created = datetime.fromtimestamp(record.created, timezone.utc)
        fields = {
            "time": created.isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if job := getattr(record, "job", None):
            fields["job"] = job
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def _start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("hecopipe").setLevel(logging.INFO)

"""A service as a process: its log, its signals and its exit."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from hecopipe.cli.terminal import report_error
from hecopipe.errors import HecopipeError
from hecopipe.model.library import configure_libraries
from hecopipe.rpc.address import Address

_ORPHAN_GRACE_S = 4.0


class Service(Protocol):
    async def run(self, on_listening: Callable[[Address], None]) -> None: ...


def serve(make_service: Callable[[], Service], *, exit_with_parent: bool) -> NoReturn:
    configure_libraries()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("hecopipe").setLevel(logging.INFO)
    # The compute thread runs Python too. By default it would hold the loop up for 5 ms at a time.
    sys.setswitchinterval(0.0005)
    if exit_with_parent:
        threading.Thread(target=_end_when_input_closes, daemon=True).start()

    async def run() -> NoReturn:
        status = 0
        try:
            task = asyncio.create_task(make_service().run(_announce))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            with suppress(asyncio.CancelledError):
                await task
        except HecopipeError as error:
            status = report_error(error)
        # The compute thread may be deep in torch, where an orderly exit would wait or crash.
        os._exit(status)

    asyncio.run(run())


def _announce(address: Address) -> None:
    print(f"listening on {address}", flush=True)


def _end_when_input_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)

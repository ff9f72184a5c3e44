"""Start a service quickly, by forking it from a process that has already imported torch."""

from __future__ import annotations

import gc
import multiprocessing
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from hecopipe.bench.forks import fork_context
from hecopipe.core.errors import HecopipeError
from hecopipe.rpc.address import Address

_STOP_TIMEOUT_S = 5.0

_context = fork_context("hecopipe.bench.faults.warm")


class Forked:
    """A forked service, which first runs the Python code in `patch` and exits with this process."""

    def __init__(self, arguments: Sequence[str], log: Path, patch: str = "") -> None:
        (its_input, self._input), (self._output, its_output) = (_context.Pipe(False) for _ in "io")
        self._log = log
        self._process = _context.Process(
            target=_serve, args=(arguments, its_input, its_output, log, patch), daemon=True
        )
        self._process.start()
        its_input.close()
        its_output.close()
        assert self._process.pid is not None
        self.pid: int = self._process.pid

    def read_address(self) -> Address:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := os.read(self._output.fileno(), 1024)):
                raise HecopipeError(f"a service did not start: {self._log.read_text()}")
            line += more
        return Address.parse(line.decode().split()[-1], insecure=True)

    @property
    def status(self) -> int | None:
        """The exit status, or None while the service runs."""
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, timeout_s: float | None = None) -> int | None:
        self._process.join(timeout_s)
        return self.status

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.wait()

    def ask_to_stop(self) -> None:
        self.send_signal(signal.SIGCONT)
        self._input.close()

    def stop(self) -> None:
        self.ask_to_stop()
        self.wait(_STOP_TIMEOUT_S)
        self.kill()
        self._output.close()


def _serve(
    arguments: Sequence[str], stdin: Connection, stdout: Connection, log: Path, patch: str
) -> None:
    os.setsid()
    gc.freeze()  # A full collection would copy every page that is shared with the parent.
    with log.open("ab") as errors:
        for number, descriptor in enumerate((stdin.fileno(), stdout.fileno(), errors.fileno())):
            os.dup2(descriptor, number)
    # With any other start method, a service that is killed leaks named locks.
    multiprocessing.set_start_method("fork", force=True)
    sys.stdin, sys.stdout = os.fdopen(0), os.fdopen(1, "w")
    sys.argv = ["hecopipe", *arguments, "--exit-with-parent"]
    exec(patch, {})
    runpy.run_module("hecopipe.cli", run_name="__main__")

"""A scheduler or a node as a child process that cannot outlive this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hecopipe.errors import HecopipeError, InputError
from hecopipe.rpc.address import Address

_STOP_TIMEOUT_S = 5.0


class Service:
    """It exits when its standard input closes, however this process ends."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        log: Path,
        *,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
        module: str = "hecopipe.cli",
    ) -> None:
        self.name, self._log = name, log
        # The user's own service settings are meant for their cluster, not for these.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HECOPIPE_")}
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", module, *arguments, "--exit-with-parent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=inherited | dict(environment or {}),
                start_new_session=True,  # Ctrl-C is for the parent, which stops them in order
            )

    def read_address(self) -> Address:
        """Waits until the service listens."""
        assert self.process.stdout is not None
        line = self.process.stdout.readline().decode()
        if not line:
            self.process.wait()
            raise self.exit_error()
        return Address.parse(line.split()[-1], insecure=True)

    def exit_error(self) -> HecopipeError:
        status = self.process.returncode
        lines = self._log.read_text(errors="replace").strip().splitlines()
        if status == InputError.exit_status and lines:
            return InputError(lines[-1].removeprefix("error: "))
        if status == -signal.SIGKILL:
            return HecopipeError(f"{self.name} was killed; is the machine out of memory?")
        return HecopipeError(f"{self.name} ended with status {status}: see {self._log}")

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_S)
        self.process.kill()
        self.process.wait()
        assert self.process.stdout is not None
        self.process.stdout.close()

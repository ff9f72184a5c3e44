"""Running a scheduler or a node as a child process that cannot outlive this one."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.model.library import users_hub_cache
from hecopipe.rpc.address import Address

STOP_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Launch:
    """Describe how to start a local service. The launcher adds the addresses to `arguments`."""

    name: str
    arguments: Sequence[str]
    state: Path
    log: Path
    address: Address | None  # its previous address, if it is being restarted
    scheduler: Address | None  # None for the scheduler itself


def start_process(launch: Launch) -> Service:
    arguments = [*launch.arguments, f"--listen={launch.address or '127.0.0.1:0'}"]
    arguments += [f"--scheduler={launch.scheduler}"] if launch.scheduler else []
    return Service(launch.name, arguments, launch.log, environment=users_hub_cache())


def exit_error(name: str, status: int, log: Path, *, was_killed: bool) -> HecopipeError:
    lines = log.read_text(errors="replace").strip().splitlines()
    if status == InputError.exit_status and lines:
        return InputError(lines[-1].removeprefix("error: "))
    if was_killed:
        return HecopipeError(f"{name} was killed; is the machine out of memory?")
    return HecopipeError(f"{name} ended with status {status}: see {log}")


def spawn(
    command: Sequence[str],
    stdout: int,
    stderr: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Start a service that exits when its standard input is closed."""
    # The user's own service settings are meant for their cluster, not for these.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HECOPIPE_")}
    return subprocess.Popen(
        [*command, "--exit-with-parent"],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=inherited | dict(environment or {}),
        start_new_session=True,  # Ctrl-C is for the parent, which stops them in order
    )


class Service:
    """Run a service in a child process, which exits when this one closes its standard input."""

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
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            command = *launcher, sys.executable, "-m", module, *arguments
            self.process = spawn(command, subprocess.PIPE, errors, environment)

    def read_address(self) -> Address:
        """Wait until the service listens, and return its address."""
        assert self.process.stdout is not None
        line = self.process.stdout.readline().decode()
        if not line:
            self.process.wait()
            raise self.exit_error()
        return Address.parse(line.split()[-1], insecure=True)

    def wait(self) -> None:
        self.process.wait()

    def exit_error(self) -> HecopipeError:
        status = self.process.returncode
        return exit_error(self.name, status, self._log, was_killed=status == -signal.SIGKILL)

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT_S)
        self.process.kill()
        self.process.wait()
        assert self.process.stdout is not None
        self.process.stdout.close()

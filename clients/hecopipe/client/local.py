"""A cluster on this machine: the ordinary services, as child processes that cannot outlive it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hecopipe.errors import HecopipeError, InputError
from hecopipe.rpc.address import Address

_STOP_TIMEOUT_S = 5.0


class Service:
    """A child process. It exits when its standard input closes, however this process ends."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        log: Path,
        *,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self.name, self._log = name, log
        # The user's own service settings are meant for their cluster, not for these.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HECOPIPE_")}
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as errors:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "hecopipe.cli", *arguments, "--exit-with-parent"],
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


class LocalCluster:
    def __init__(self, state: Path, logs: Path, model_dir: Path | None) -> None:
        self._state, self._logs = state, logs
        self._lend = [f"--model-dir={model_dir}"] if model_dir else []
        self._services: list[Service] = []
        self._stopping = False
        self.on_exit: Callable[[], None] = lambda: None
        self.scheduler: Address | None = None

    def start_scheduler(self) -> Address:
        self.scheduler = self._start("scheduler", ["scheduler"]).read_address()
        return self.scheduler

    def start_nodes(self, count: int, device: str, threads: int | None) -> None:
        threads = threads or max(1, _usable_cores() // count)
        for name in (f"stage-{index}" for index in range(count)):
            options = {
                "scheduler": self.scheduler,
                "name": name,
                "device": device,
                "threads": threads,
            }
            self._start(name, ["node", *(f"--{key}={value}" for key, value in options.items())])

    def check(self) -> None:
        """Raises if a service has ended."""
        for service in self._services:
            if service.process.poll() is not None:
                raise service.exit_error()

    def close(self) -> None:
        self._stopping = True
        for service in self._services:
            service.ask_to_stop()
        for service in self._services:
            service.stop()

    def _start(self, name: str, arguments: list[str]) -> Service:
        arguments += ["--listen=127.0.0.1:0", f"--state={self._state / name}", *self._lend]
        service = Service(name, arguments, self._logs / f"{name}.log")
        self._services.append(service)
        threading.Thread(target=self._await_exit, args=[service], daemon=True).start()
        return service

    def _await_exit(self, service: Service) -> None:
        service.process.wait()
        if not self._stopping:
            self.on_exit()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

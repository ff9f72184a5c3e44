"""Running the commands of paired devices, each with a state folder of its own."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from hecopipe.bench.pairing.lan import Lan

T = TypeVar("T")

_TIMEOUT_S = 150.0


class Devices(AbstractContextManager["Devices"]):
    """Without a `lan`, they listen and look for each other on loopback."""

    def __init__(self, folder: Path, lan: Lan | None = None) -> None:
        self.folder, self._lan = folder, lan
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        self.launchers: dict[str, list[str]] = {}  # for those with a wrapper, such as faketime
        self._started: list[subprocess.Popen[bytes]] = []

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            _kill_tree(process)

    def spawn(self, device: str, *arguments: object, log: str = "") -> subprocess.Popen[bytes]:
        """Start a command. What it prints goes to `self.log(log or device)`."""
        with (self.folder / f"{log or device}.log").open("ab") as file:
            process = subprocess.Popen(
                self._command(device, arguments),
                stdout=file,
                stderr=file,
                env=self._environment(device),
            )
        self._started.append(process)
        return process

    def run(self, device: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command, environment = self._command(device, arguments), self._environment(device)
        return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)

    def start(self, device: str, *options: str) -> str:
        """Run `hecopipe start`, and return its join code."""
        known = len(self._codes(device))
        self.agents[device] = self.spawn(device, "start", *self.options(device), *options)
        return self.wait_until(lambda: self._codes(device)[known:], "a join code")[0]

    def join(self, device: str, *arguments: str) -> None:
        self.agents[device] = self.spawn(device, "join", *arguments, *self.options(device))

    def options(self, device: str) -> list[str]:
        return [f"--name={device}", "--threads=1", *["--listen=127.0.0.1:0"] * (not self._lan)]

    def power_off(self, device: str) -> None:
        _kill_tree(self.agents.pop(device))

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def status(self, device: str) -> dict[str, Any]:
        done = self.run(device, "status", "--json")
        return {"nodes": [], "jobs": []} if done.returncode else dict(json.loads(done.stdout))

    def wait_for_nodes(self, device: str, count: int) -> None:
        def are_there() -> bool:
            nodes = self.status(device)["nodes"]
            return sum(node["state"] in ("idle", "busy") for node in nodes) == count

        self.wait_until(are_there, f"{count} nodes", 1.0)

    def wait_until(self, condition: Callable[[], T], what: str, pause_s: float = 0.05) -> T:
        give_up_at = time.monotonic() + _TIMEOUT_S
        while not (result := condition()):
            if time.monotonic() > give_up_at:
                logs = (f"{p.name}:\n{p.read_text()[-3000:]}" for p in self.folder.glob("*.log"))
                raise TimeoutError(f"gave up waiting for {what}\n" + "\n".join(logs))
            time.sleep(pause_s)
        return result

    def _codes(self, device: str) -> list[str]:
        with suppress(FileNotFoundError):
            return re.findall(r"^Join code: (\S+)", self.log(device), re.MULTILINE)
        return []

    def _command(self, device: str, arguments: tuple[object, ...]) -> list[str]:
        launcher = (
            *(self._lan.launcher(device) if self._lan else ()),
            *self.launchers.get(device, ()),
        )
        return [*launcher, sys.executable, "-m", "hecopipe.cli", *map(str, arguments)]

    def _environment(self, device: str) -> dict[str, str]:
        return os.environ | {"HECOPIPE_STATE": str(self.folder / device)}


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()

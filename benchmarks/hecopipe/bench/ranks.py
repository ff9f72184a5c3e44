"""Start a baseline's processes, and read the events that they record."""

from __future__ import annotations

import json
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hecopipe.bench.airlink import Airlink, host_address
from hecopipe.bench.forks import fork_context
from hecopipe.bench.rank import Rank, run_rank
from hecopipe.bench.workloads import STAGES
from hecopipe.core.errors import HecopipeError, InputError

_FORKS = fork_context("hecopipe.bench.peer", "hecopipe.bench.ftpipehd")
# Before torch 2.8, its pipelining waits for only one transfer of each batch on gloo, and hangs.
PEER_CAN_RUN = tuple(map(int, version("torch").split(".")[:2])) >= (2, 8)


class Ranks:
    """One baseline's processes, loaded and ready to start, on `air`'s hosts or on loopback."""

    def __init__(self, stack: ExitStack, module: str, air: Airlink | None, **orders: Any) -> None:
        if module == "peer" and not PEER_CAN_RUN:
            raise InputError("torch.distributed.pipelining needs torch 2.8 or later to run on gloo")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = [host_address(host) if air else "127.0.0.1" for host in range(STAGES)]
        self._ranks = [
            Rank(number=n, scratch=scratch, hosts=hosts, **orders) for n in range(STAGES)
        ]
        self._processes: list[Any] = []
        self._pipes = []
        stack.callback(self._stop)
        for rank in self._ranks:
            pipe, far_end = _FORKS.Pipe()
            namespace = air.namespaces[rank.number] if air else None
            process = _FORKS.Process(target=run_rank, args=(module, rank, namespace, far_end))
            with far_end:
                process.start()
            self._processes.append(process)
            self._pipes.append(stack.enter_context(pipe))
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            try:
                pipe.recv_bytes()
            except EOFError:
                process.join()
                self._check()

    def start(self) -> None:
        for pipe in self._pipes:
            pipe.send_bytes(b"start")

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def events(self, kind: str, ranks: slice = slice(None)) -> list[dict[str, float]]:
        self._check()
        files = (rank.events for rank in self._ranks[ranks] if rank.events.exists())
        lines = (line for file in files for line in file.read_text().split("\n")[:-1])
        return sorted((e for e in map(json.loads, lines) if kind in e), key=lambda e: e["at"])

    def step_ends(self) -> list[float]:
        """Return the time at which each step ended on the first stage, which finishes it last."""
        return [event["at"] for event in self.events("step", slice(1))]

    def wait_for(self, kind: str, value: int) -> list[dict[str, float]]:
        """Wait until an event of this kind reaches `value`, and return all events of the kind.

        Use this only on loopback, because no packets are forwarded while it waits.
        """
        while not any(each[kind] >= value for each in self.events(kind)):
            time.sleep(0.5)
        return self.events(kind)

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()

    def _check(self) -> None:
        for rank, process in zip(self._ranks, self._processes, strict=True):
            if process.exitcode is not None:
                log = rank.log.read_text()[-3000:] if rank.log.exists() else ""
                raise HecopipeError(f"a baseline ended with status {process.exitcode}:\n{log}")

"""Starting a baseline's ranks, and reading what they did."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from hecopipe.bench.airlink import Airlink, forward, host_address
from hecopipe.bench.rank import Rank
from hecopipe.bench.results import Run
from hecopipe.bench.workloads import STAGES, WORKLOADS, Materials
from hecopipe.client.plots import Timeline
from hecopipe.emulator.scenario import Scenario
from hecopipe.errors import HecopipeError


class Ranks:
    """One baseline's processes: on the hosts of `air`, or else on loopback."""

    def __init__(self, stack: ExitStack, module: str, air: Airlink | None, **orders: Any) -> None:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = [host_address(host) if air else "127.0.0.1" for host in range(STAGES)]
        self._ranks = [
            Rank(number=n, scratch=scratch, hosts=hosts, **orders) for n in range(STAGES)
        ]
        self._log = stack.enter_context((scratch / "log").open("w+"))
        self._processes = [
            subprocess.Popen(
                [
                    *(air.launcher(rank.number) if air else []),
                    *(sys.executable, "-m", f"hecopipe.bench.{module}", rank.model_dump_json()),
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "air0" if air else "lo"},
            )
            for rank in self._ranks
        ]
        self._is_stopped = False
        stack.callback(self.stop)

    def wait_until_ready(self) -> None:
        for process in self._processes:
            if process.stdout and not process.stdout.readline():
                process.wait()
                self._check()

    def start(self) -> None:
        for process in self._processes:
            assert process.stdin is not None
            os.write(process.stdin.fileno(), b"\n")

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def stop(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            self.send_signal(signal.SIGKILL)
            for process in self._processes:
                process.communicate()

    def events(self, kind: str, ranks: slice = slice(None)) -> list[dict[str, float]]:
        self._check()
        files = (rank.events for rank in self._ranks[ranks] if rank.events.exists())
        lines = (line for file in files for line in file.read_text().split("\n")[:-1])
        return sorted((e for e in map(json.loads, lines) if kind in e), key=lambda e: e["at"])

    def step_ends(self) -> list[float]:
        """At the first stage, which ends a step last."""
        return [event["at"] for event in self.events("step", slice(1))]

    def wait_for(self, kind: str, value: int) -> list[dict[str, float]]:
        """The events of a kind, once one has that value. For loopback: it forwards no packets."""
        while not any(each[kind] >= value for each in self.events(kind)):
            time.sleep(0.5)
        return self.events(kind)

    def _check(self) -> None:
        if not self._is_stopped and any(each.poll() is not None for each in self._processes):
            self._log.seek(0)
            raise HecopipeError(f"a baseline failed:\n{self._log.read()[-3000:]}")


def run_side_by_side(
    systems: Sequence[tuple[str, str]],
    scenario: Scenario,
    least_s: float,
    workload: str,
    materials: Materials,
    split: list[int],
    seed: int,
) -> list[Run]:
    """Each (module, TCP) on a channel of its own. They wait for their links nearly all the time,
    so they can share the processor."""
    orders = {"workload": workload, "materials": materials.folder, "split": split, "seed": seed}
    with ExitStack() as stack:
        airs = [
            stack.enter_context(closing(Airlink(scenario, STAGES, tcp, seed))) for _, tcp in systems
        ]
        groups = [
            Ranks(stack, module, air, **orders)
            for (module, _), air in zip(systems, airs, strict=True)
        ]
        for group in groups:
            group.wait_until_ready()
        zero = time.monotonic()
        for group, air in zip(groups, airs, strict=True):
            air.network.begin(zero)
            group.start()

        def all_are_done() -> bool:
            done = [g for g in groups if _is_enough(g.step_ends(), least_s, scenario.rate.period_s)]
            for group in done:
                group.stop()
            return len(done) == len(groups)

        forward(airs, all_are_done, ask_every_s=1.0)
        return [_as_run(group, zero, WORKLOADS[workload].tokens_per_step) for group in groups]


def _is_enough(ends: Sequence[float], least_s: float, period_s: float) -> bool:
    """Whole loops of the trace, with as many steps as an asynchronous pipeline has in flight."""
    if len(ends) <= STAGES:
        return False
    whole_s = (ends[-1] - ends[0]) // period_s * period_s
    return whole_s >= max(least_s, ends[STAGES] - ends[0])


def _as_run(group: Ranks, zero: float, tokens_per_step: int) -> Run:
    ends = np.array(group.step_ends())
    queue_bytes, queue_messages = (
        _mean_queue(group, np.append(zero, ends), f) for f in (float, np.sign)
    )
    timeline = Timeline((ends - zero).tolist(), [tokens_per_step] * len(ends), queue_bytes)
    return Run(timeline, queue_messages)


def _mean_queue(group: Ranks, edges: Any, weigh: Any) -> list[float]:
    """Between each two edges, on the mean link."""
    events = group.events("queued")
    if not events:
        return []
    times = np.array([each["at"] for each in events])
    changes = np.array([weigh(each["queued"]) for each in events])
    integrals = np.maximum(edges[:, None] - times, 0) @ changes
    return [float(each) for each in np.diff(integrals) / np.diff(edges) / (2 * (STAGES - 1))]

"""Measure how backlogged links share a channel with each other and with TCP, using real packets.

This needs root and iproute2.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Annotated

import typer

from hecopipe.bench.airlink import Airlink, forward
from hecopipe.bench.link_host import Job, Report
from hecopipe.bench.runs import print_header, print_row
from hecopipe.emulator.scenario import SCENARIOS, Scenario

Pairs = Sequence[tuple[int, int]]  # (from, to) hosts

_PIPELINE = ((0, 1), (1, 2), (2, 3), (3, 2), (2, 1), (1, 0))
_SCHEDULER = 4
_CONTROL = tuple(pair for n in range(4) for pair in ((n, _SCHEDULER), (_SCHEDULER, n)))
_CONNECT_S, _HEAD_START_S, _WARM_UP_S = 2.5, 2.0, 1.0

app = typer.Typer()
Only = Annotated[list[str] | None, typer.Option(help="Run only the rows that contain this.")]


@dataclass(frozen=True)
class _Traffic:
    tensors: Pairs
    control: Pairs = ()
    tcp: Pairs = ()
    tensor_bytes: tuple[int, int] = (20_000, 60_000)
    links_delay_s: float = 0.0
    tcp_delay_s: float = 0.0


_BESIDE_TCP = {
    "One link; TCP between the same hosts, and later": _Traffic(
        [(0, 1)], tcp=[(0, 1)], tcp_delay_s=_HEAD_START_S
    ),
    "One link; TCP between the same hosts, and earlier": _Traffic(
        [(0, 1)], tcp=[(0, 1)], links_delay_s=_HEAD_START_S
    ),
    "One link; TCP between other hosts": _Traffic([(0, 1)], tcp=[(2, 3)]),
    "Six links; TCP between the first two stages": _Traffic(_PIPELINE, tcp=[(0, 1)]),
    "Six links; TCP between other hosts": _Traffic(_PIPELINE, tcp=[(4, 5)]),
}


@app.command()
def slow(seconds: float = 40, scale: float = 1 / 8, only: Only = None) -> None:
    """Measure how much of a slow channel a four-stage pipeline's six links fill."""
    traffic = _Traffic(_PIPELINE, _CONTROL, tensor_bytes=(6_000, 20_000))
    print_header("Scenario", "Payload", "Tensors alone", "Queue drops", "Repair")
    for name, scenario in SCENARIOS.items():
        if only and not any(each in name for each in only):
            continue
        scaled = replace(scenario, rate=scenario.rate.scaled(scale))
        total, fates = _run(scaled, traffic, seconds)
        capacity = _capacity_bytes(scaled, seconds)
        shares = (
            (total.tensor_bytes + total.control_bytes) / capacity,
            total.tensor_bytes / capacity,
            fates["dropped"] / fates.total(),
            total.repair_bytes / total.delivered_bytes,
        )
        print_row(f"`{name}`", *map("{:.1%}".format, shares))


@app.command()
def tcp(seconds: float = 30, only: Only = None) -> None:
    """Measure the shares of `stable` that links and one bulk cubic flow get beside each other."""
    scenario = SCENARIOS["stable"]
    capacity = _capacity_bytes(scenario, seconds)
    print_header("Traffic", "Links", "Cubic")
    for name, traffic in _BESIDE_TCP.items():
        if only and not any(each in name for each in only):
            continue
        total, _ = _run(scenario, traffic, seconds)
        print_row(name, f"{total.tensor_bytes / capacity:.0%}", f"{total.tcp_bytes / capacity:.0%}")


def _capacity_bytes(scenario: Scenario, seconds: float) -> float:
    """Return what the channel's whole rate carries in the `seconds` after the warm-up."""
    ticks = range(round(seconds * 1e3))
    return sum(scenario.rate.at(_WARM_UP_S + (tick + 0.5) / 1e3) for tick in ticks) / 1e3


def _run(scenario: Scenario, traffic: _Traffic, seconds: float) -> tuple[Report, Counter[str]]:
    """Return the sum of the hosts' reports, and the bytes offered to the channel by their fate."""
    count = 1 + max(map(max, (*traffic.tensors, *traffic.control, *traffic.tcp)))
    with closing(Airlink(scenario, count)) as air, ExitStack() as stack:
        hosts = [stack.enter_context(_start(air, number)) for number in range(count)]
        for host in hosts:
            stack.callback(host.kill)
        for number, host in enumerate(hosts):
            if not host.stdout or host.stdout.readline() != "ready\n":
                sys.exit(f"host {number} did not start")
        start = time.monotonic() + _CONNECT_S
        zero = start + max(traffic.links_delay_s, traffic.tcp_delay_s)
        end = zero + _WARM_UP_S + seconds
        for number, host in enumerate(hosts):
            job = Job(
                tensors_to=_targets(traffic.tensors, number),
                control_to=_targets(traffic.control, number),
                tcp_to=_targets(traffic.tcp, number),
                tensor_bytes=traffic.tensor_bytes,
                links_start_at=start + traffic.links_delay_s,
                tcp_starts_at=start + traffic.tcp_delay_s,
                counted=(end - seconds, end),
            )
            print(job.model_dump_json(), file=host.stdin, flush=True)
        forward([air], until=lambda: time.monotonic() >= zero, ask_every_s=0.005)
        air.network.begin(zero)
        forward([air], until=lambda: time.monotonic() >= end)
        total: Counter[str] = Counter()
        for host in hosts:
            total.update(Report.model_validate_json(host.communicate()[0]).model_dump())
        return Report(**total), air.network.bytes


def _start(air: Airlink, number: int) -> subprocess.Popen[str]:
    command = [*air.launcher(number), sys.executable, "-m", "hecopipe.bench.link_host", str(number)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _targets(pairs: Pairs, host: int) -> list[int]:
    return [target for source, target in pairs if source == host]


if __name__ == "__main__":
    app()

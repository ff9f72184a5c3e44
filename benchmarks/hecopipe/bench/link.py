"""Compare the link with plain gRPC on cubic and on BBR, using real packets.

Each system gets two hosts and a half-duplex channel of its own, and none is told the rate.
This needs root and iproute2.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import typer

from hecopipe.bench.airlink import Airlink, forward, host_address
from hecopipe.bench.runs import print_header, print_row
from hecopipe.client.scenarios import load_scenario
from hecopipe.emulator.scenario import BURSTS, SCENARIOS, Scenario

# For each label, the system that link_ends runs and the hosts' default TCP congestion control.
_SYSTEMS = {
    "Link": ("auto", "cubic"),
    "Link, resending only": ("resend", "cubic"),
    "Link on gRPC": ("grpc", "cubic"),
    "Plain, BBR": ("plain", "bbr"),
    "Plain, cubic": ("plain", "cubic"),
}
_USUAL = ("Link", "Link on gRPC", "Plain, BBR", "Plain, cubic")
_STABLE = SCENARIOS["stable"]
_WARM_UP_S = 1.0

app = typer.Typer()


@dataclass(frozen=True)
class _Flow:
    arrivals: list[tuple[float, float, int]]  # (arrived, sent, bytes), in the scenario's time
    core_shares: tuple[float, float]

    def mbit(self, seconds: float) -> float:
        size = sum(size for at, _, size in self.arrivals if _WARM_UP_S <= at < seconds)
        return size * 8e-6 / (seconds - _WARM_UP_S)


@app.command()
def goodput(seconds: float = 11) -> None:
    """Measure the Mbit/s of messages at each loss rate, and the link's processor time."""
    cases = {f"{loss:.0%}": replace(_STABLE, loss=loss) for loss in (0, 0.01, 0.05, 0.1, 0.2)}
    cases["Bursts"] = replace(_STABLE, bursts=BURSTS)
    of_limit = "Of rate \N{MULTIPLICATION SIGN} (1 \N{MINUS SIGN} loss)"
    print_header("Loss", _USUAL[0], of_limit, *_USUAL[1:], "Core, UDP", "Core, gRPC")
    for name, scenario in cases.items():
        flows = [_run(scenario, seconds, 0, [label])[0] for label in _USUAL]
        burst_loss = BURSTS.loss * BURSTS.length_ms / (BURSTS.length_ms + BURSTS.apart_ms)
        limit = scenario.rate.mean_mbit * (1 - (burst_loss if scenario.bursts else scenario.loss))
        speeds = [flow.mbit(seconds) for flow in flows]
        cores = (", ".join(map("{:.0%}".format, flow.core_shares)) for flow in flows[:2])
        ours, *others = map("{:.1f}".format, speeds)
        print_row(name, ours, f"{speeds[0] / limit:.0%}", *others, *cores)


@app.command()
def traces(files: list[Path], seconds: float = 100) -> None:
    """Measure the Mbit/s of messages over the first --seconds of each trace."""
    labels = ("Link", "Plain, BBR", "Plain, cubic")
    print_header("Trace", *labels, "Link / BBR")
    for file in files:
        flows = _side_by_side(load_scenario(str(file)), seconds, 0, labels)
        speeds = [flow.mbit(seconds) for flow in flows]
        print_row(file.stem, *map("{:.2f}".format, speeds), f"{speeds[0] / speeds[1]:.0%}")


@app.command()
def latency(seconds: float = 60, loss: float = 0.05) -> None:
    """Measure the median and 99th percentile of the milliseconds to deliver one message."""
    print_header("Message", *_SYSTEMS, "Messages timed")
    for size in (20_000, 200_000):
        cells, counts = [], []
        for flow in _side_by_side(replace(_STABLE, loss=loss), seconds, size, list(_SYSTEMS)):
            times = [(at - sent) * 1e3 for at, sent, _ in flow.arrivals if sent >= _WARM_UP_S]
            median, tail = np.percentile(times, [50, 99])
            cells.append(f"{median:,.0f} / {tail:,.0f}")
            counts.append(str(len(times)))
        print_row(f"{size // 1000} kB", *cells, ", ".join(counts))


@app.command()
def outage(wait_s: float = 25) -> None:
    """Measure the seconds from the end of an outage to the next whole message."""
    print_header("Outage", *_USUAL)
    for length_s in (2, 8, 30):
        start, end = 2.0, 2.0 + length_s
        wait = min(wait_s, 2 * length_s)
        scenario = replace(_STABLE, outages=((start, length_s),))
        cells = []
        for flow in _side_by_side(scenario, end + wait, 0, _USUAL):
            after = [at - end for at, _, _ in flow.arrivals if at >= end]
            cells.append(f"{after[0]:.2f}" if after else f"over {wait:.0f}")
        print_row(f"{length_s} s", *cells)


def _side_by_side(
    scenario: Scenario, seconds: float, size: int, labels: Sequence[str]
) -> list[_Flow]:
    with ProcessPoolExecutor(len(labels)) as pool:
        runs = pool.map(partial(_run, scenario, seconds, size), [[label] for label in labels])
        return [flows[0] for flows in runs]


def _run(scenario: Scenario, seconds: float, size: int, labels: Sequence[str]) -> list[_Flow]:
    """Run a flow for each system in `labels`, all at once and between the same two hosts."""
    with closing(Airlink(scenario, 2, tcp=_SYSTEMS[labels[0]][1])) as air:

        def start(host: int, *arguments: str) -> subprocess.Popen[str]:
            command = [*air.launcher(host), sys.executable, "-m", "hecopipe.bench.link_ends"]
            pipe = subprocess.PIPE
            end = subprocess.Popen([*command, *arguments], stdin=pipe, stdout=pipe, text=True)
            if not end.stdout or end.stdout.readline() != "ready\n":
                sys.exit(f"{' '.join(arguments)} did not start")
            return end

        ends = [(_SYSTEMS[x][0], f"{host_address(1)}:{7000 + i}") for i, x in enumerate(labels)]
        receivers = [start(1, "receive", *each) for each in ends]
        senders = [start(0, "send", *each, str(size)) for each in ends]
        zero = time.monotonic()
        air.network.begin(zero)
        forward([air], until=lambda: time.monotonic() >= zero + seconds)
        reports = [json.loads(end.communicate()[0]) for end in (*senders, *receivers)]
    return [
        _Flow(
            [(at - zero, sent - zero, size) for at, sent, size in received["arrivals"]],
            (sent["core_seconds"] / seconds, received["core_seconds"] / seconds),
        )
        for sent, received in zip(reports[: len(ends)], reports[len(ends) :], strict=True)
    ]


if __name__ == "__main__":
    app()

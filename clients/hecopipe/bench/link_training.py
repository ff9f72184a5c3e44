"""Lossless training of mini on real packets: how full it keeps the channel, and whether any
scenario or carrier changes its weights. Needs root and iproute2."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import typer

from hecopipe.bench import mini
from hecopipe.bench.airlink import Airlink, host_address
from hecopipe.bench.runs import print_header, print_row
from hecopipe.client.local import Service
from hecopipe.emulator.network import Network
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS, Scenario

_UNDISTURBED = replace(SCENARIOS["stable"], rate=Rate.constant(10_000), delay_ms=0, jitter_ms=0)
_SCHEDULER_HOST = mini.STAGES
_SCHEDULER = f"{host_address(_SCHEDULER_HOST)}:7470"
# Activations and gradients of width 256, in fp32, across each cut.
_BITS_PER_TOKEN = 2 * (mini.STAGES - 1) * 256 * 32


def main(data: Path, steps: int = 4, only: str = "") -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        mini.write_mini(folder / "mini")
        (folder / "held-out.txt").write_text(data.read_text("utf-8")[-500:])
        air = stack.enter_context(closing(Airlink(_UNDISTURBED, mini.STAGES + 1)))
        _start_cluster(air, folder, stack)

        def train(scenario: Scenario, carrier: str, out: Path) -> float:
            options = [
                *mini.OPTIONS, f"--model={folder / 'mini'}", f"--data={data}", f"--out={out}",
                f"--eval-data={folder / 'held-out.txt'}", f"--steps={steps}", "--codec=fp32",
                "--split=1,1,1,1", f"--carrier={carrier}", f"--scheduler={_SCHEDULER}",
            ]  # fmt: skip
            _run_client(air, scenario, options)
            return float(json.loads((out / "summary.json").read_text())["tokens_per_s"])

        train(_UNDISTURBED, "grpc", folder / "undisturbed")
        print_header("Scenario", "Carrier", "Tokens/s", "Share of the mean rate", "Weights")
        for name, carrier in product([only] if only else SCENARIOS, ("udp", "grpc")):
            out = folder / f"{name}-{carrier}"
            speed = train(SCENARIOS[name], carrier, out)
            share = speed * _BITS_PER_TOKEN / (SCENARIOS[name].rate.mean_mbit * 1e6)
            same = _weights(out) == _weights(folder / "undisturbed")
            print_row(
                name, carrier, f"{speed:.0f}", f"{share:.0%}", "identical" if same else "DIFFER"
            )


def _start_cluster(air: Airlink, folder: Path, stack: ExitStack) -> None:
    for host in range(mini.STAGES + 1):
        name = f"host-{host}"
        node = ["node", f"--scheduler={_SCHEDULER}", f"--name={name}", "--threads=1"]
        arguments = [
            *(["scheduler"] if host == _SCHEDULER_HOST else node),
            f"--listen={host_address(host)}:7470", f"--state={folder / name}",
            f"--model-dir={folder / 'mini'}", "--insecure",
        ]  # fmt: skip
        service = Service(name, arguments, folder / f"{name}.log", launcher=air.launcher(host))
        stack.callback(service.stop)
        service.read_address()


def _run_client(air: Airlink, scenario: Scenario, options: list[str]) -> None:
    air.network = Network(scenario, seed=0)
    air.network.begin(time.monotonic())
    command = [sys.executable, "-m", "hecopipe.cli", "train", "--insecure", *options]
    with tempfile.TemporaryFile("w+") as log:
        client = subprocess.Popen(
            [*air.launcher(_SCHEDULER_HOST), *command], stdout=log, stderr=log
        )
        air.forward(until=lambda: client.poll() is not None)
        if client.returncode:
            log.seek(0)
            sys.exit(log.read())


def _weights(out: Path) -> list[bytes]:
    return [shard.read_bytes() for shard in sorted((out / "model").glob("*.safetensors"))]


if __name__ == "__main__":
    typer.run(main)

"""What the services cost where the link costs nothing: mini in fp32, beside the peer."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import typer

from hecopipe.bench import mini
from hecopipe.bench.runs import print_header, print_row, run_training


def main(data: Path, steps: int = 30, repeats: int = 3) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        mini.write_mini(model)
        systems: dict[str, Callable[[], float]] = {
            "peer, 4 microbatches": partial(_peer, model, data, steps, 4),
            "peer, 8 microbatches": partial(_peer, model, data, steps, 8),
            "HeCoPipe": partial(_ours, model, data, steps),
        }
        # In turns, so that a busy spell on the machine hits all alike.
        rounds = [{name: run() for name, run in systems.items()} for _ in range(repeats)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in systems}
    best_peer = max(speed for name, speed in medians.items() if name.startswith("peer"))
    print_header("System", "Tokens/s, median", "Each run", "Share of the best peer")
    for name, median in medians.items():
        runs = ", ".join(f"{each[name]:.0f}" for each in rounds)
        print_row(name, f"{median:.0f}", runs, f"{median / best_peer:.0%}")


def _ours(model: Path, data: Path, steps: int) -> float:
    options = f"--model={model}", f"--data={data}", f"--steps={steps}", "--threads=1"
    return float(run_training(*options, *mini.OPTIONS, "--codec=fp32")["tokens_per_s"])


def _peer(model: Path, data: Path, steps: int, microbatches: int) -> float:
    quiet = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            "-m",
            "hecopipe.bench.peer",
            model,
            data,
            f"file://{scratch}/meet",
        ]
        ranks = [
            subprocess.Popen(
                list(map(str, [*command, rank, steps, microbatches])),
                stdout=subprocess.PIPE,
                env=os.environ | quiet,
            )
            for rank in range(mini.STAGES)
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    return float(outputs[-1])


if __name__ == "__main__":
    typer.run(main)

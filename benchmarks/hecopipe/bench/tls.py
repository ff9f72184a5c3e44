"""Measure what TLS costs mini over four stages on loopback, with every tensor sent over gRPC."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import typer

from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import print_header, print_row, run_training, start_cluster
from hecopipe.bench.workloads import WORKLOADS
from hecopipe.model.library import configure_libraries
from hecopipe.rpc.certs import write_certs


def main(data: Path, steps: int = 12, rounds: int = 4) -> None:
    """Compare mini's tokens/s on the text in DATA, with and without TLS."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_mini(folder / "mini")
        write_certs(folder / "certs")
        clusters = {
            name: [start_cluster(stack, folder / name, folder / "mini", "abcd", *trust)[0], *trust]
            for name, trust in (("Plaintext", []), ("TLS", [f"--certs={folder / 'certs'}"]))
        }
        job = f"--model={folder / 'mini'}", f"--data={data}", f"--steps={steps}", "--carrier=grpc"
        plan = *WORKLOADS["mini"].options, "--split=1,1,1,1", "--microbatches=8"
        speeds: dict[str, list[float]] = {name: [] for name in clusters}
        for turn in range(rounds):
            for name in sorted(clusters, reverse=turn % 2 == 1):
                speeds[name].append(run_training(*clusters[name], *job, *plan)["tokens_per_s"])
    print_header("", "Tokens/s in each round", "Median, of plaintext's")
    for name, each in speeds.items():
        share = median(each) / median(speeds["Plaintext"])
        print_row(name, ", ".join(f"{speed:,.0f}" for speed in each), f"{share:.0%}")


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)

"""Train mini losslessly on real packets. This needs root and iproute2."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import typer

from hecopipe.bench.cluster import UNCONSTRAINED, Cluster
from hecopipe.bench.runs import print_header, print_row, read_summary
from hecopipe.bench.workloads import WORKLOADS, Materials
from hecopipe.emulator.scenario import SCENARIOS, Scenario

_MINI = WORKLOADS["mini"]


def main(data: Path, steps: int = 4, only: str = "") -> None:
    """Measure how full each carrier keeps the channel, and check that the weights never differ.

    Every scenario is run, unless --only names one.
    """
    with ExitStack() as stack:
        materials = Materials(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        materials.prepare(_MINI, data)
        cluster = Cluster(stack, materials.folder, materials.model)

        def train(scenario: Scenario, carrier: str) -> tuple[float, list[bytes]]:
            out = cluster.train(
                scenario, 0, *_MINI.options, f"--steps={steps}", "--codec=fp32", "--split=1,1,1,1",
                f"--data={materials.text('train')}", f"--eval-data={materials.text('glimpse')}",
                f"--carrier={carrier}",
            )  # fmt: skip
            shards = sorted((out / "model").glob("*.safetensors"))
            return read_summary(out)["tokens_per_s"], [shard.read_bytes() for shard in shards]

        _, undisturbed = train(UNCONSTRAINED, "grpc")
        print_header("Scenario", "Carrier", "Tokens/s", "Share of the mean rate", "Weights")
        for name, carrier in product([only] if only else SCENARIOS, ("udp", "grpc")):
            speed, weights = train(SCENARIOS[name], carrier)
            share = speed * _MINI.bits_per_token(32, 32) / (SCENARIOS[name].rate.mean_mbit * 1e6)
            verdict = "identical" if weights == undisturbed else "DIFFER"
            print_row(name, carrier, f"{speed:.0f}", f"{share:.0%}", verdict)


if __name__ == "__main__":
    typer.run(main)

"""What the services cost where the link costs nothing: mini on loopback, beside the peer."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import typer

from hecopipe.bench.baselines import Ranks
from hecopipe.bench.runs import print_header, print_row, run_training
from hecopipe.bench.workloads import STAGES, WORKLOADS, Materials

_MINI = WORKLOADS["mini"]


def main(data: Path, steps: int = 30, repeats: int = 3) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        materials = Materials(Path(scratch))
        materials.prepare(_MINI, data)
        systems: dict[str, Callable[[], float]] = {
            "peer, 4 microbatches": partial(_peer, materials, steps, 4),
            "peer, 8 microbatches": partial(_peer, materials, steps, 8),
            "HeCoPipe, fp32": partial(_ours, materials, steps, "--codec=fp32"),
            "HeCoPipe, adaptive": partial(_ours, materials, steps, "--compute=fp32"),
        }
        # In turns, so that a busy spell on the machine hits all alike.
        rounds = [{name: run() for name, run in systems.items()} for _ in range(repeats)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in systems}
    best_peer = max(speed for name, speed in medians.items() if name.startswith("peer"))
    print_header("System", "Tokens/s, median", "Each run", "Share of the best peer")
    for name, median in medians.items():
        runs = ", ".join(f"{each[name]:.0f}" for each in rounds)
        print_row(name, f"{median:.0f}", runs, f"{median / best_peer:.0%}")


def _ours(materials: Materials, steps: int, option: str) -> float:
    summary = run_training(
        f"--model={materials.model}", f"--data={materials.text('train')}", f"--steps={steps}",
        f"--eval-data={materials.text('glimpse')}", "--threads=1", option, *_MINI.options,
    )  # fmt: skip
    return float(summary["tokens_per_s"])


def _peer(materials: Materials, steps: int, microbatches: int) -> float:
    with ExitStack() as stack:
        orders = {
            "materials": materials.folder,
            "split": [1] * STAGES,
            "microbatches": microbatches,
        }
        ranks = Ranks(stack, "peer", None, workload="mini", **orders)
        ranks.wait_for("step", steps)
        ends = ranks.step_ends()
    return (len(ends) - 1) * _MINI.tokens_per_step / (ends[-1] - ends[0])


if __name__ == "__main__":
    typer.run(main)

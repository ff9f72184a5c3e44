"""Compare HeCoPipe with torch.distributed.pipelining on loopback, where the link costs nothing.

All systems stay loaded and take short turns, since a shared machine's speed drifts within a minute.
"""

from __future__ import annotations

import signal
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import typer

from hecopipe.bench.ranks import Ranks
from hecopipe.bench.runs import print_header, print_row, run_training, start_cluster
from hecopipe.bench.workloads import STAGES, WORKLOADS, Materials
from hecopipe.model.library import configure_libraries

_MINI = WORKLOADS["mini"]


def main(data: Path, steps: int = 8, rounds: int = 7) -> None:
    """Measure each system's tokens/s on loopback, training mini on the text in DATA."""
    with ExitStack() as stack:
        materials = Materials(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        materials.prepare(_MINI, data)
        names = [f"stage-{index}" for index in range(STAGES)]
        scheduler, _ = start_cluster(stack, materials.folder, materials.model, names)
        ours = partial(_ours, materials, steps, scheduler)
        ours("--codec=fp32")  # This untimed run loads the libraries.
        systems: dict[str, Callable[[], float]] = {
            "torch pipelining, 4 microbatches": _peer(stack, materials, steps, 4),
            "HeCoPipe, `fp32`": partial(ours, "--codec=fp32"),
            "torch pipelining, 8 microbatches": _peer(stack, materials, steps, 8),
            "HeCoPipe, `adaptive`": ours,
        }
        turns = [{name: run() for name, run in systems.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in turns) for name in systems}
    peers = [name for name in systems if name.startswith("torch")]
    best_peer = max(medians[name] for name in peers)
    print_header("System", "Median", "Lowest to highest", "Each turn", "Share of torch's best")
    for name in sorted(systems, key=lambda name: name not in peers):
        speeds = [each[name] for each in turns]
        print_row(
            name,
            f"{medians[name]:,.0f}",
            f"{min(speeds):,.0f} to {max(speeds):,.0f}",
            ", ".join(map("{:.0f}".format, speeds)),
            f"{medians[name] / best_peer:.0%}",
        )


def _ours(materials: Materials, steps: int, *options: str) -> float:
    """Train with HeCoPipe over gRPC, as a local run does, and return its tokens/s."""
    summary = run_training(
        f"--model={materials.model}", f"--data={materials.text('train')}", f"--steps={steps}",
        f"--eval-data={materials.text('glimpse')}", "--carrier=grpc", "--split=1,1,1,1",
        *options, *_MINI.options,
    )  # fmt: skip
    return float(summary["tokens_per_s"])


def _peer(stack: ExitStack, materials: Materials, steps: int, count: int) -> Callable[[], float]:
    orders = {"materials": materials.folder, "split": [1] * STAGES, "microbatches": count}
    ranks = Ranks(stack, "peer", None, workload="mini", **orders)
    ranks.start()
    ranks.wait_for("step", 1)
    ranks.send_signal(signal.SIGSTOP)

    def take_turn() -> float:
        done = len(ranks.step_ends())
        ranks.send_signal(signal.SIGCONT)
        ranks.wait_for("step", done + steps)
        ranks.send_signal(signal.SIGSTOP)
        ends = ranks.step_ends()[done:]
        return (len(ends) - 1) * _MINI.tokens_per_step / (ends[-1] - ends[0])

    return take_turn


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)

"""Compare the planner's cut with an even cut, on two nodes of unequal speed."""

from __future__ import annotations

import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from hecopipe.bench import mini
from hecopipe.bench.runs import print_header, print_row, run_training, start_cluster

_AWAKE_S = 0.005


@contextmanager
def slowed(pid: int, factor: float) -> Iterator[None]:
    """Make a process `factor` times slower by stopping it in short spells, as throttling does."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(_AWAKE_S):
            os.kill(pid, signal.SIGSTOP)
            time.sleep((factor - 1) * _AWAKE_S)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main(data: Path, blocks: int = 12, steps: int = 6) -> None:
    """Measure the tokens/s of both cuts, with one node asleep two thirds of the time."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mini.write_mini(folder / "model", blocks)
        (folder / "glimpse.txt").write_text(data.read_text("utf-8")[-200:], "utf-8")

        scheduler, (_, slow) = start_cluster(stack, folder, folder / "model", ["fast", "slow"])
        options = [
            scheduler, f"--model={folder / 'model'}", f"--data={data}", f"--steps={steps}",
            f"--eval-data={folder / 'glimpse.txt'}", "--stages=2", "--batch-size=16", "--full",
        ]  # fmt: skip
        run_training(*options, "--steps=1")  # This run loads the libraries at full speed.
        with slowed(slow.process.pid, 3):
            even = run_training(*options, f"--split={blocks // 2},{blocks - blocks // 2}")
            planned = run_training(*options)
    print_header("Cut", "Blocks", "Tokens/s", "Over the even cut")
    for name, summary in (("even", even), ("planned", planned)):
        cut = ", ".join(f"{stage['node']} {stage['blocks']}" for stage in summary["stages"])
        speed = summary["tokens_per_s"]
        print_row(name, cut, f"{speed:.0f}", f"{speed / even['tokens_per_s']:.2f}")


if __name__ == "__main__":
    typer.run(main)

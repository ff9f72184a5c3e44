"""Compare the layout that the planner chooses with the others, in mixes of devices and links.

The models have random weights and are narrow, so that nearly all of a node's time is its pace.
"""

from __future__ import annotations

import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import typer

from hecopipe.bench.cluster import Cluster, steps_lasting
from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import IN_FP32, print_header, print_row, read_metrics
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.model.library import configure_libraries

_JOB = "--steps=200", "--batch-size=8", "--seq-len=32", "--lr=1e-3", IN_FP32
_FOR_S = 40.0  # two loops of a trace


@dataclass(frozen=True)
class Mix:
    paces_ms: tuple[float, ...]  # from the fastest
    scenario: str
    rate_scale: float
    blocks: int = 8
    width: int = 256
    full: bool = False

    def layouts(self) -> list[str]:
        """Return the flags of each layout of all nodes, and of all but a weak one."""
        nodes, is_weak = len(self.paces_ms), self.paces_ms[-1] > 2 * self.paces_ms[0]
        found = ["--stages 1"]
        for count in (nodes, nodes - 1)[: 1 + (is_weak and nodes > 2)]:
            found += [f"--stages {count}", f"--workers {count} --scheme dgd"]
            found += [f"--workers {count} --local-steps auto"] * (not self.full)
        return found + ["--workers 2 --stages 2 --scheme dgd"] * (nodes == 4 and not is_weak)


MIXES = {
    "Four alike, `stable`": Mix((2, 2, 2, 2), "stable", 1),
    "Four alike, `mobility-loss` at 1/8": Mix((2, 2, 2, 2), "mobility-loss", 1 / 8),
    "Three and one 8 times as slow, `stable` at 1/8": Mix((2, 2, 2, 16), "stable", 1 / 8),
    "Two, one twice as slow, `loss` at 1/32": Mix((2, 4), "loss", 1 / 32),
    "Four alike, `--full`, `stable` at 1/8": Mix((2, 2, 2, 2), "stable", 1 / 8, full=True),
    "Three alike, `--full` of 3 blocks of width 64, `stable`": Mix(
        (6, 6, 6), "stable", 1, blocks=3, width=64, full=True
    ),
}


def main(text: Path, at_once: int = 3) -> None:
    """Time each layout on TEXT for 40 s. AT_ONCE mixes run together, each on its own channel."""
    print_header("Mix", "Chosen", "Its tokens/s", "The fastest", "Its tokens/s too", "Share")
    with ProcessPoolExecutor(at_once, get_context("spawn"), configure_libraries) as pool:
        for name, (chosen, speeds) in zip(
            MIXES, pool.map(partial(_measure, text), MIXES.values()), strict=True
        ):
            own, best = speeds.pop(""), max(speeds, key=speeds.__getitem__)
            figures = f"{own:.0f}", f"`{best}`", f"{speeds[best]:.0f}", f"{own / speeds[best]:.0%}"
            print_row(name, chosen, *figures)
            typer.echo(speeds, err=True)


def _measure(text: Path, mix: Mix) -> tuple[str, dict[str, float]]:
    """Return the planner's words for its choice, and the tokens/s by flags."""
    scenario = SCENARIOS[mix.scenario]
    scenario = replace(scenario, rate=scenario.rate.scaled(mix.rate_scale))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_mini(folder / "model", mix.blocks, mix.width)
        (glimpse := folder / "glimpse.txt").write_text(text.read_text()[-60:])
        cluster = Cluster(stack, folder, folder / "model", mix.paces_ms, len(mix.paces_ms))
        options = *_JOB, f"--data={text}", f"--eval-data={glimpse}", *["--full"] * mix.full
        chosen, speeds = "", {}
        for flags in ("", *mix.layouts()):
            out = cluster.train(scenario, 0, *options, *flags.split(), for_s=_FOR_S)
            first, *rest = steps_lasting(read_metrics(out), _FOR_S)
            seconds = rest[-1]["seconds"] - first["seconds"]
            speeds[flags] = sum(each["tokens"] for each in rest) / seconds
            chosen = chosen or cluster.said.partition("Taking ")[2].partition("\n")[0]
    return chosen, speeds


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)

"""Run real workers on loopback, to check the virtual times and to measure freezes and overhead.

A paced worker computes the real gradient and then sleeps, as if it had a device of its own.
"""

from __future__ import annotations

import json
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise, product
from pathlib import Path
from statistics import fmean, median
from typing import Any

import typer

from hecopipe.bench.coding.trials import SCHEMES, TRIALS, WORKERS, Setting
from hecopipe.bench.coding.tuning import Cell
from hecopipe.bench.runs import print_header, print_row, read_metrics, run_training, start_cluster
from hecopipe.client.service import Service
from hecopipe.model.library import configure_libraries
from hecopipe.pipeline.learning_rate import learning_rate

app = typer.Typer(add_completion=False)

_PGC = ("pgc-fr", "pgc-cr", "pgc-fresh")
_SETTING = Setting(lr=0.005, momentum=0.6)


@dataclass(frozen=True)
class PacedCluster:
    folder: Path
    scheduler: str
    nodes: Sequence[Service]

    def train(self, cell: Cell, workers: int, steps: int, unit_s: float, out: Path) -> Any:
        (self.folder / "pace.json").write_text(json.dumps([unit_s, cell.kind, cell.s, 0]))
        return run_training(
            self.scheduler, f"--model={self.folder / 'vit'}", f"--data={self.folder / 'digits'}",
            f"--workers={workers}", f"--stragglers={cell.s}", f"--scheme={cell.scheme}",
            f"--steps={steps}", f"--batch-size={8 * workers}", f"--lr={_SETTING.lr}",
            f"--momentum={_SETTING.momentum}", "--codec=fp32", "--carrier=grpc", out=out,
        )  # fmt: skip


@contextmanager
def paced_cluster(count: int) -> Iterator[PacedCluster]:
    from hecopipe.bench.coding.tasks import digits, write_vit

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for split, pairs in zip(("train", "val"), digits(), strict=True):
            for number, (label, png) in enumerate(pairs):
                (folder / "digits" / split / str(label)).mkdir(parents=True, exist_ok=True)
                (folder / "digits" / split / str(label) / f"{number}.png").write_bytes(png)
        scheduler, _ = start_cluster(stack, folder, write_vit(folder), [])

        def start(number: int) -> Service:
            name = f"worker-{number}"
            arguments = "node", scheduler, f"--name={name}", f"--state={folder / name}"
            node = Service(
                name,
                [*arguments, "--threads=1"],
                folder / f"{name}.log",
                environment={"PACE_SETTINGS": f"{folder}/pace.json", "PACE_WORKER": str(number)},
                module="hecopipe.bench.coding.paced_node",
            )
            stack.callback(node.stop)
            return node

        yield PacedCluster(folder, scheduler, list(map(start, range(count))))


@app.command()
def check(steps: int = 20, unit_s: float = 0.25) -> None:
    """Compare twelve paced workers, three of them stragglers, with the same run in virtual time."""
    from hecopipe.bench.coding.replay import replay
    from hecopipe.bench.coding.tasks import load_task

    pairs = ("Time per step", "Staleness", "Held-out loss")
    print_header("Stragglers", "Scheme", *(f"{each}: virtual, real" for each in pairs))
    cells: dict[tuple[str, str], tuple[str, ...]] = {}
    with paced_cluster(WORKERS) as cluster:
        task = load_task(TRIALS["coding"], None, cluster.folder / "virtual")
        for kind, scheme in product(("none", "exponential"), SCHEMES):
            cell, out = Cell(kind, 3, scheme), cluster.folder / f"{kind}-{scheme}"
            real = cluster.train(cell, WORKERS, steps, unit_s, out)
            timeline, rows = islice(cell.timeline(0), steps), task.rows(0, skewed=False)
            virtual = list(
                replay(task, timeline, rows, _SETTING, lambda n: learning_rate(n, steps, 1, None))
            )
            virtual_step = (virtual[-1].ends_at - virtual[0].ends_at) / (steps - 1)
            cells[kind, scheme] = (
                f"{virtual_step:.2f}, {fmean(_step_times(read_metrics(out))) / unit_s:.2f}",
                f"{fmean(each.staleness for each in virtual):.1f}, {real['staleness_mean']:.1f}",
                f"{task.held_out_loss():.2f}, {real['eval_loss']:.2f}",
            )
            print_row(kind, f"`{scheme}`", *cells[kind, scheme])
    print("\nBy scheme, with the staleness and the loss under exponential delays:\n")
    print_header("Scheme", "No stragglers: time per step", "Exponential: time per step", *pairs[1:])
    for scheme in SCHEMES:
        print_row(f"`{scheme}`", cells["none", scheme][0], *cells["exponential", scheme])


@app.command()
def frozen(steps: int = 30, unit_s: float = 0.2) -> None:
    """Freeze two neighbours among six paced workers, for the middle third of each run.

    Each cell has the figures before, during and after the freeze.
    """
    print_header(
        "Scheme", "ms per step", "Training loss at the end", "Steps that one of the two answered"
    )
    with paced_cluster(6) as cluster, ThreadPoolExecutor(1) as pool:
        for scheme in _PGC:
            out, victims = cluster.folder / scheme, cluster.nodes[:2]
            cell = Cell("none", 2, scheme)  # type: ignore[arg-type]
            run = pool.submit(cluster.train, cell, 6, 3 * steps, unit_s, out)
            for step, number in ((steps, signal.SIGSTOP), (2 * steps, signal.SIGCONT)):
                while len(read_metrics(out)) < step and not run.done():
                    time.sleep(0.02)
                for node in victims:
                    node.process.send_signal(number)
            run.result()
            lines, names = read_metrics(out), {node.name for node in victims}
            thirds = [lines[max(0, i * steps - 1) : (i + 1) * steps] for i in range(3)]
            print_row(
                f"`{scheme}`",
                ", ".join(f"{1e3 * fmean(_step_times(third)):.0f}" for third in thirds),
                ", ".join(f"{fmean(line['loss'] for line in third[-5:]):.2f}" for third in thirds),
                ", ".join(
                    str(sum(bool(names - set(line["stragglers"])) for line in third[-steps:]))
                    for third in thirds
                ),
            )


@app.command()
def speed(data: Path, steps: int = 15, rounds: int = 3) -> None:
    """Time each scheme's steps on four workers that are not paced, training all of mini."""
    from hecopipe.bench.mini import write_mini

    times: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_mini(folder / "mini")
        scheduler, _ = start_cluster(stack, folder, folder / "mini", list("abcd"))
        for turn, scheme in product(range(rounds), ("dgd", *_PGC)):
            run_training(
                scheduler, f"--model={folder / 'mini'}", f"--data={data}", "--full", "--workers=4",
                f"--scheme={scheme}", f"--steps={steps}", "--batch-size=16", "--codec=fp32",
                "--carrier=grpc", out=folder / f"{scheme}-{turn}",
            )  # fmt: skip
            times[scheme].append(fmean(_step_times(read_metrics(folder / f"{scheme}-{turn}"))))
    print_header("Scheme", "ms per step, in each round", "Median, over dgd's")
    for scheme, each in times.items():
        ratio = median(each) / median(times["dgd"])
        print_row(f"`{scheme}`", ", ".join(f"{1e3 * s:.0f}" for s in each), f"{ratio:.2f}")


def _step_times(lines: Sequence[dict[str, Any]]) -> list[float]:
    return [after["seconds"] - before["seconds"] for before, after in pairwise(lines)]


if __name__ == "__main__":
    configure_libraries()
    app()

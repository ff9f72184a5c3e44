"""Measure what fault tolerance costs on mini, in time to recover, throughput and memory."""

from __future__ import annotations

import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import typer

from hecopipe.bench.faults.rig import Rig
from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import print_header, print_row, read_metrics, start_training
from hecopipe.bench.workloads import WORKLOADS
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.model.library import configure_libraries
from hecopipe.schema.status import JobStatus

app = typer.Typer(add_completion=False)

_NODES = "a", "b", "c", "d"
_ENDLESS = "--steps=1000000", "--warmup-steps=10"


@dataclass
class Trial:
    rig: Rig
    out: Path
    run: subprocess.Popen[bytes]

    @property
    def job(self) -> JobStatus:
        return self.rig.status().jobs[-1]

    def wait_for(self, condition: Callable[[], object], poll_s: float = 0.1) -> None:
        while not condition():
            if self.run.poll() is not None:
                raise SystemExit(self.out.with_suffix(".log").read_text())
            time.sleep(poll_s)

    def wait_for_steps(self, nodes: int, count: int) -> None:
        """Wait until the job trains on `nodes` nodes, and then for `count` more steps."""

        def is_training() -> bool:
            job = self.job
            return job.detail == "training" and bool(job.plan and len(job.plan.nodes) == nodes)

        self.wait_for(is_training)
        until = self.job.step + count
        self.wait_for(lambda: self.job.step >= until)


@contextmanager
def _trial(data: Path, scenario: str | None, *options: str) -> Iterator[Trial]:
    """Start a cluster and a job on mini, and yield once the job has done its first step."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_mini(model := folder / "mini")
        rig = stack.enter_context(closing(Rig(folder, SCENARIOS.get(scenario or ""), _NODES)))
        rig.start_scheduler()
        for name in _NODES:
            rig.start_node(name, f"--model-dir={model}")
        files = f"--scheduler={rig.scheduler}", f"--model={model}", f"--data={data}"
        trial = Trial(rig, folder / "run", start_training(folder / "run", *files, *options))
        stack.callback(lambda: trial.run.kill())
        trial.wait_for(lambda: read_metrics(trial.out))
        if rig.relay:
            rig.relay.begin()
        yield trial


@app.command()
def recovery(data: Path) -> None:
    """Kill each node in turn, losing its disk, and measure the seconds until a step ends."""
    print_header("Link", *(f"Stage {number}" for number in range(len(_NODES))))
    stable = f"`stable`, {SCENARIOS['stable'].rate.mean_mbit:.0f} Mbit/s"
    for label, scenario in (("Loopback", None), (stable, "stable")):
        with _trial(data, scenario, *WORKLOADS["mini"].options, *_ENDLESS) as trial:
            # Stopping leaves a backup on the scheduler, as a run of some minutes would have.
            trial.run.send_signal(signal.SIGINT)
            trial.run.wait()
            assert trial.job.exposure.replica_step
            trial.run = start_training(trial.out, "--resume")
            seconds = []
            for number in range(len(_NODES)):
                trial.wait_for_steps(len(_NODES), 2)
                plan = trial.job.plan
                assert plan is not None
                started = time.monotonic()
                trial.rig.services[plan.nodes[number]].kill()
                trial.wait_for_steps(len(_NODES) - 1, 1)
                seconds.append(f"{time.monotonic() - started:.1f} s")
                trial.rig.start(plan.nodes[number], keeps_disk=False)
        print_row(label, *seconds)


@app.command()
def throughput(data: Path, scenario: str = "mobility-loss") -> None:
    """Compare the tokens/s with the default checkpoints and with none.

    The steps cover one whole backup period, which ends when the backup reaches the scheduler.
    """
    options = *WORKLOADS["mini"].options, *_ENDLESS
    with _trial(data, scenario, *options) as trial:
        trial.wait_for(lambda: trial.job.exposure.replica_step, poll_s=2)
        period, lines = trial.job.exposure.replica_step, read_metrics(trial.out)
    with _trial(data, scenario, *options, "--checkpoint-seconds=0") as trial:
        trial.wait_for(lambda: trial.job.step > len(lines), poll_s=2)
        without = read_metrics(trial.out)[: len(lines)]
    print_header("Steps", "Tokens/s with", "Without", "Cost")
    end = len(lines)
    for label, first, last in (
        ("The period", end - period, end),
        ("Before the copy", end - period, period),
        ("During it", period, end),
    ):
        ours, theirs = (_tokens_per_s(each[first - 1 : last]) for each in (lines, without))
        cost = f"{1 - ours / theirs:.1%}"
        print_row(f"{label}: {first} to {last}", f"{ours:,.0f}", f"{theirs:,.0f}", cost)


@app.command()
def memory(data: Path, steps: int = 2000) -> None:
    """Measure the median resident MB in each quarter of a run with frequent checkpoints."""
    common = "--batch-size=4", "--seq-len=32", "--checkpoint-seconds=5", *_ENDLESS
    print_header("Job", "Process", "1st quarter", "2nd", "3rd", "4th")
    jobs = {
        "Pipeline, `--full`": ("--stages=4", "--full", "--replica-seconds=15"),
        "Workers, LoRA": ("--workers=4",),
    }
    clients = []
    for label, kind in jobs.items():
        with _trial(data, None, *common, *kind) as trial:
            pids = {name: each.pid for name, each in trial.rig.services.items()}
            sizes: dict[str, list[list[int]]] = {}
            while (step := trial.job.step) < steps and trial.run.poll() is None:
                for name, pid in (pids | {"client": trial.run.pid}).items():
                    quarters = sizes.setdefault(name, [[], [], [], []])
                    quarters[4 * step // steps].append(psutil.Process(pid).memory_info().rss)
                time.sleep(0.5)
        print_row(label, "Scheduler", *_megabytes([sizes["scheduler"]]))
        print_row("", "Nodes", *_megabytes([sizes[name] for name in _NODES]))
        clients.append(sizes["client"])
    print_row("Both", "Client", *_megabytes(clients))


def _megabytes(processes: Sequence[list[list[int]]]) -> Iterator[str]:
    """Yield, for each quarter, the range of the processes' median sizes in MB."""
    for quarter in zip(*processes, strict=True):
        low, high = (round(of(map(median, quarter)) / 1e6) for of in (min, max))
        yield str(low) if low == high else f"{low}-{high}"


def _tokens_per_s(lines: Sequence[dict[str, Any]]) -> float:
    tokens: int = sum(line["tokens"] for line in lines[1:])
    return tokens / float(lines[-1]["seconds"] - lines[0]["seconds"])


if __name__ == "__main__":
    configure_libraries()
    app()

"""What surviving costs, on mini: the time to recover, the throughput, and the memory."""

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
        """On a plan of that many nodes."""

        def is_training() -> bool:
            job = self.job
            return job.detail == "training" and bool(job.plan and len(job.plan.nodes) == nodes)

        self.wait_for(is_training)
        until = self.job.step + count
        self.wait_for(lambda: self.job.step >= until)


@contextmanager
def _trial(data: Path, scenario: str | None, *options: str) -> Iterator[Trial]:
    """From its first step."""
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
    """From SIGKILL to the end of the next step, for each node in turn. Its disk goes with it."""
    print_header("Link", *(f"Stage {number}" for number in range(len(_NODES))))
    for scenario in (None, "stable"):
        with _trial(data, scenario, *WORKLOADS["mini"].options, *_ENDLESS) as trial:
            # Stopping leaves a copy on the scheduler, as a run of some minutes would have.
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
        print_row(scenario or "loopback", *seconds)


@app.command()
def throughput(data: Path, scenario: str = "mobility-loss") -> None:
    """Over one whole period of the defaults, which ends as its copy arrives; and without any."""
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
        ("One period", end - period, end),
        ("Before the copy", end - period, period),
        ("During it", period, end),
    ):
        ours, theirs = (_tokens_per_s(each[first - 1 : last]) for each in (lines, without))
        cost = f"{1 - ours / theirs:.1%}"
        print_row(f"{label}: {first} to {last}", f"{ours:,.0f}", f"{theirs:,.0f}", cost)


@app.command()
def memory(data: Path, steps: int = 2000) -> None:
    """Resident megabytes, as medians over each quarter of the run. Checkpoints come often."""
    common = "--batch-size=4", "--seq-len=32", "--checkpoint-seconds=5", *_ENDLESS
    print_header("Job", "Process", "1st quarter", "2nd", "3rd", "4th")
    for kind in (("--stages=4", "--full", "--replica-seconds=15"), ("--workers=4",)):
        with _trial(data, None, *common, *kind) as trial:
            pids = {name: each.pid for name, each in trial.rig.services.items()}
            sizes: dict[str, list[list[int]]] = {}
            while (step := trial.job.step) < steps and trial.run.poll() is None:
                for name, pid in (pids | {"client": trial.run.pid}).items():
                    quarters = sizes.setdefault(name, [[], [], [], []])
                    quarters[4 * step // steps].append(psutil.Process(pid).memory_info().rss)
                time.sleep(0.5)
        for name, quarters in sizes.items():
            print_row(kind[0], name, *(f"{median(each) / 1e6:.0f}" for each in quarters))


def _tokens_per_s(lines: Sequence[dict[str, Any]]) -> float:
    tokens: int = sum(line["tokens"] for line in lines[1:])
    return tokens / float(lines[-1]["seconds"] - lines[0]["seconds"])


if __name__ == "__main__":
    configure_libraries()
    app()

"""Run lossless jobs under seeded random faults. Each must end with an undisturbed run's weights."""

from __future__ import annotations

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import typer

from hecopipe.bench.faults.rig import Rig, host_of
from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import print_header, print_row, read_metrics, read_summary, start_training
from hecopipe.core.errors import HecopipeError
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import Scenario
from hecopipe.model.library import configure_libraries

NODES = "a", "b", "c", "d"
SERVICES = "scheduler", *NODES
JOBS = {
    "pipeline, LoRA": ("--pipeline",),
    "pipeline, LoRA, steps overlapped": ("--pipeline", "--staleness=1"),
    "dgd": ("--workers=3", "--scheme=dgd"),
    "pipeline, --full, one spare": ("--full", "--stages=3"),
    "pipeline, --full, steps overlapped": ("--full", "--pipeline", "--staleness=1"),
    "gc-cr": ("--workers=4", "--scheme=gc-cr"),
    "dgd, two stages": ("--workers=2", "--stages=2", "--scheme=dgd"),
    "local steps": ("--workers=3", "--local-steps=auto"),
    "local steps, two stages": ("--workers=2", "--stages=2", "--local-steps=auto"),
}
_OPTIONS = "--codec=fp32", "--seq-len=16", "--batch-size=12", "--lr=1e-4"
_CADENCE = "--checkpoint-seconds=1", "--replica-seconds=3"
_NETWORK = Scenario(Rate.constant(200), delay_ms=3, jitter_ms=1, loss=0.01)
# Faults last up to twice the grace period, so about half are waited out.
_GRACE_S = 4
_HANG_S = 150.0
_SAME_WITHIN = 1e-5
# Local steps depend on timing, so only their loss is compared: as a share of what was learned.
_NEAR_WITHIN = 0.1

# A fault is a generator that does its damage, yields a description, and then ends the fault.
Fault = Callable[[Rig, random.Random], Iterator[str]]


def kill(rig: Rig, chance: random.Random) -> Iterator[str]:
    rig.services[victim := chance.choice(SERVICES)].kill()
    yield victim
    rig.start(victim)


def lost_node_disk(rig: Rig, chance: random.Random) -> Iterator[str]:
    rig.services[victim := chance.choice(NODES)].kill()
    yield victim
    rig.start(victim, keeps_disk=False)


def lost_scheduler_disk(rig: Rig, _: random.Random) -> Iterator[str]:
    rig.services["scheduler"].kill()
    yield "scheduler"
    rig.start("scheduler", keeps_disk=False)


def freeze(rig: Rig, chance: random.Random) -> Iterator[str]:
    service = rig.services[victim := chance.choice(SERVICES)]
    service.send_signal(signal.SIGSTOP)
    yield victim
    service.send_signal(signal.SIGCONT)


def partition(rig: Rig, chance: random.Random) -> Iterator[str]:
    apart = chance.sample(NODES, chance.randint(1, 2))
    pairs = {(a, b) for a in apart for b in SERVICES if b not in apart}
    yield from _cut(rig, pairs | {(b, a) for a, b in pairs}, " and ".join(apart))


def one_way_outage(rig: Rig, chance: random.Random) -> Iterator[str]:
    source, target = chance.sample(SERVICES, 2)
    yield from _cut(rig, {(source, target)}, f"{source} > {target}")


def truncated_checkpoint(rig: Rig, chance: random.Random) -> Iterator[str]:
    """Truncate one of a service's newest checkpoint files, and kill it so the file is needed."""
    for victim in chance.sample(SERVICES, len(SERVICES)):
        if any((rig.folder / victim).glob("checkpoints/*/[!.]*")):
            rig.services[victim].kill()
            files = sorted((rig.folder / victim).glob("checkpoints/*/[!.]*"))
            newest = [file for file in files if file.parent == files[-1].parent]
            for file in chance.sample(newest, min(1, len(newest))):
                os.truncate(file, file.stat().st_size // 2)
                yield str(file.relative_to(rig.folder))
            rig.start(victim)
            return


FAULTS: tuple[Fault, ...] = (
    kill,
    lost_node_disk,
    lost_scheduler_disk,
    freeze,
    partition,
    one_way_outage,
    truncated_checkpoint,
)


def _cut(rig: Rig, pairs: set[tuple[str, str]], label: str) -> Iterator[str]:
    assert rig.relay is not None
    cuts = {(host_of(source), host_of(target)) for source, target in pairs}
    rig.relay.network.cuts |= cuts
    yield label
    rig.relay.network.cuts -= cuts


@contextmanager
def _suffering(
    rig: Rig, fault: Fault, chance: random.Random, counts: Counter[str]
) -> Iterator[None]:
    course = fault(rig, chance)
    if label := next(course, None):
        counts[name := fault.__name__.replace("_", " ")] += 1
        print(f"{time.strftime('%X')} {name}: {label}", file=sys.stderr, flush=True)
    yield
    next(course, None)


def _step_of(rig: Rig) -> int | None:
    with suppress(HecopipeError, StopIteration):
        return next(job.step for job in rig.status().jobs if job.detail == "training")
    return None


def _await_steps(rig: Rig, run: subprocess.Popen[bytes]) -> None:
    give_up_at, first = time.monotonic() + _HANG_S, None
    while run.poll() is None:
        if time.monotonic() > give_up_at:
            sys.exit(f"no step in {_HANG_S:.0f} s without a fault: {rig.status()}")
        step = _step_of(rig)
        if None not in (first, step) and step != first:
            return
        first = step
        time.sleep(0.2)


def _disturb(rig: Rig, run: subprocess.Popen[bytes], chance: random.Random) -> Counter[str]:
    """Inject one to three faults at a time until the run ends, often during a recovery."""
    counts: Counter[str] = Counter()
    _await_steps(rig, run)
    while run.poll() is None:
        with ExitStack() as faults:
            for _ in range(chance.choice((1, 1, 2, 3))):
                faults.enter_context(_suffering(rig, chance.choice(FAULTS), chance, counts))
                time.sleep(chance.uniform(0, 2))
            time.sleep(chance.choice((0, chance.uniform(0, 2 * _GRACE_S))))
        if chance.random() < 0.6:
            _await_steps(rig, run)
        time.sleep(chance.uniform(0, 3))
    return counts


def _largest_difference(a: Path, b: Path) -> float:
    from safetensors.numpy import load_file

    ours, theirs = (
        {k: v for shard in out.glob("model/*.safetensors") for k, v in load_file(shard).items()}
        for out in (a, b)
    )
    return max(float(abs(ours[name] - theirs[name]).max()) for name in ours.keys() | theirs.keys())


def _compare_losses(summary: dict[str, Any], calm: dict[str, Any]) -> str:
    excess = summary["eval_loss"] - calm["eval_loss"]
    if abs(excess) > _NEAR_WITHIN * (calm["eval_loss_before"] - calm["eval_loss"]):
        sys.exit(f"local steps ended at {summary['eval_loss']}, not near {calm['eval_loss']}")
    return f"loss {excess:+.3f}"


def main(
    data: Path,
    faults: int = 100,
    seed: int = 0,
    steps: int = 150,
    keep: Path | None = None,
    only: str = "",
) -> None:
    """Train on the text in DATA under at least --faults random faults, and check the weights.

    --keep names a new folder in which to keep the logs and the runs. --only is a regular expression
    that chooses among the jobs.
    """
    chance, totals, worst = random.Random(seed), Counter[str](), 0.0
    kinds = [kind for kind in JOBS if re.search(only, kind)]
    with ExitStack() as stack:
        folder = keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_mini(folder / "model", width=32)
        rig = stack.enter_context(closing(Rig(folder, _NETWORK, NODES)))
        rig.start_scheduler(f"--grace-seconds={_GRACE_S}")
        calm = stack.enter_context(closing(Rig(folder / "calm")))
        calm.folder.mkdir()
        calm.start_scheduler()
        for name in NODES:
            rig.start_node(name)
            calm.start_node(name)

        def start(where: Rig, out: Path, kind: str) -> subprocess.Popen[bytes]:
            files = (
                f"--scheduler={where.scheduler}",
                f"--model={folder / 'model'}",
                f"--data={data}",
            )
            options = *_OPTIONS, *_CADENCE, *JOBS[kind], f"--steps={steps}", "--microbatches=4"
            run = start_training(out, *files, *options)
            stack.callback(run.kill)
            return run

        print_header("Job", "Faults", "Recoveries", "Steps redone", "Largest weight difference")
        for number, kind in enumerate(cycle(kinds)):
            out, reference = folder / f"run-{number}", calm.folder / f"run-{number % len(kinds)}"
            if not reference.exists() and start(calm, reference, kind).wait():
                sys.exit(reference.with_suffix(".log").read_text())
            counts = _disturb(rig, run := start(rig, out, kind), chance)
            if run.returncode:
                sys.exit(out.with_suffix(".log").read_text())
            if [line["step"] for line in read_metrics(out)] != list(range(1, steps + 1)):
                sys.exit(f"{out} does not have each step once")
            summary, difference = read_summary(out), _largest_difference(out, reference)
            outcome = f"{difference:.1g}"
            if summary["spec"]["local_steps"]:
                difference, outcome = 0.0, _compare_losses(summary, read_summary(reference))
            figures = summary["recoveries"], summary["steps_redone"], outcome
            print_row(kind, counts.total(), *figures)
            totals, worst = totals + counts, max(worst, difference)
            if totals.total() >= faults and number + 1 >= len(kinds):
                break
    print(f"\n{totals.total()} faults: {', '.join(f'{n} {k}' for k, n in totals.most_common())}")
    if worst > _SAME_WITHIN:
        sys.exit("the weights differ")


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)

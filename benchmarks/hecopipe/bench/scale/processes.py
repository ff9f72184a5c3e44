"""Measure the overhead of many real nodes, on a model so small that computing costs little."""

from __future__ import annotations

import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import typer

from hecopipe import client
from hecopipe.bench import mini
from hecopipe.bench.faults.rig import Rig
from hecopipe.bench.runs import print_header, print_row

_STEPS, _WARM_STEPS = 40, 10
_LAYOUTS = [("stages", 2), ("stages", 4), ("stages", 8), *(("workers", n) for n in (6, 12, 24))]


def main(text: Path) -> None:
    """Time LoRA steps of 24 rows of 16 tokens on more and more nodes, over UDP on loopback."""
    with tempfile.TemporaryDirectory() as scratch, closing(Rig(Path(scratch))) as rig:
        mini.write_mini(model := rig.folder / "model", blocks=8, width=32)
        (glimpse := rig.folder / "held-out.txt").write_text(text.read_text()[-500:])
        scheduler = psutil.Process(rig.start_scheduler().pid)
        scheduler_ms = "The scheduler's processor time in it, ms"
        print_header("Nodes", "To the first step, s", "A step, ms", scheduler_ms)
        with client.connect(rig.scheduler) as cluster:
            for layout, nodes in _LAYOUTS:
                while len(rig.services) <= nodes:
                    rig.start_node(f"node-{len(rig.services)}")
                while sum(node.state == "idle" for node in cluster.status().nodes) < nodes:
                    time.sleep(0.1)
                options = {layout: nodes, "steps": _STEPS, "batch_size": 24, "seq_len": 16}
                marks = {0: (time.monotonic(), 0.0)}
                job = cluster.submit(model, text, eval_data=glimpse, **options)
                for step in job.watch():
                    marks[step.step] = time.monotonic(), sum(scheduler.cpu_times()[:2])
                job.delete()
                spent = zip(marks[_WARM_STEPS], marks[_STEPS], strict=True)
                step_ms = (f"{1e3 * (b - a) / (_STEPS - _WARM_STEPS):.0f}" for a, b in spent)
                print_row(f"{nodes} {layout}", f"{marks[1][0] - marks[0][0]:.1f}", *step_ms)


if __name__ == "__main__":
    typer.run(main)

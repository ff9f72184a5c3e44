"""Train the `edge` workload on replicas, on real packets: undisturbed, in outages and in faults."""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import typer

from hecopipe.bench.cluster import Cluster
from hecopipe.bench.runs import print_header, print_row, read_metrics, read_summary
from hecopipe.bench.workloads import WORKLOADS, Materials
from hecopipe.model.library import configure_libraries

_EDGE = WORKLOADS["edge"]
_PERIOD_S, _DOWN_S = 120.0, 60.0

app = typer.Typer(add_completion=False)


@app.command()
def train(
    text: Path,
    options: list[str],
    scenario: str = "mobility-loss",
    down: str = "",
    nodes: int = 4,
    steps: int = _EDGE.steps,
) -> None:
    """Train on TEXT once with each of the OPTIONS, such as 'workers=4,local-steps=auto' or 'auto'.

    With --down, links are cut for the last 60 s of every 120: 'all' of them, or those between the
    'halves' of the nodes, of which the first has the scheduler.
    """
    hosts, far = range(nodes + 1), range(nodes // 2, nodes)
    pairs = (p for p in product(hosts, hosts) if down == "all" or (p[0] in far) != (p[1] in far))
    cuts = set(pairs) if down else set()
    with _cluster(text, nodes) as (cluster, materials):

        def disturb(seconds: float, _: Path) -> None:
            cluster.cut(cuts if seconds % _PERIOD_S >= _PERIOD_S - _DOWN_S else ())

        print_header("Options", "Seconds", "Tokens/s", "Tokens", "Held-out loss", "Recoveries")
        for each in options:
            flags = [f"--{flag}" for flag in each.split(",") if flag != "auto"]
            out = cluster.train(
                _EDGE.scenario(scenario), 0, *_options(materials, steps), *flags, disturb=disturb
            )
            summary, loss = read_summary(out), materials.held_out_loss(out / "model")
            layout = {k: summary["spec"][k] for k in ("workers", "stages", "local_steps")}
            print_row(
                " ".join(f"--{k.replace('_', '-')} {v}" for k, v in layout.items() if v),
                *(f"{summary['seconds']:,.0f}", f"{summary['tokens'] / summary['seconds']:.1f}"),
                *(f"{summary['tokens']:,}", f"{loss:.4f}", summary["recoveries"]),
            )


@app.command()
def faults(text: Path, scenario: str = "stable", steps: int = 6) -> None:
    """Train four workers of two stages. After each STEPS steps one stage is frozen, then killed."""
    phases = {"Undisturbed": None, "Frozen": signal.SIGSTOP, "Killed": signal.SIGKILL}
    signals = {1 + steps * i: each for i, each in enumerate(phases.values()) if each}
    with _cluster(text, 8) as (cluster, materials):

        def disturb(_: float, out: Path) -> None:
            if each := signals.pop(len(read_metrics(out)), None):
                cluster.services[1].process.send_signal(each)

        options = *_options(materials, 1 + steps * len(phases)), "--workers=4", "--stages=2"
        out = cluster.train(
            _EDGE.scenario(scenario), 0, *options, "--stragglers=1", disturb=disturb
        )
        ends_s, redone = [line["seconds"] for line in read_metrics(out)], read_summary(out)
        took_s = [ends_s[steps * (i + 1)] - ends_s[steps * i] for i in range(len(phases))]
        print_header("One stage", "Tokens/s", "Share of the undisturbed speed")
        for name, seconds in zip(phases, took_s, strict=True):
            speed = steps * _EDGE.tokens_per_step / seconds
            print_row(name, f"{speed:.1f}", f"{took_s[0] / seconds:.0%}")
        print(f"\n{redone['recoveries']} recoveries, {redone['steps_redone']} steps done again")


@contextmanager
def _cluster(text: Path, nodes: int) -> Iterator[tuple[Cluster, Materials]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        materials = Materials(folder, _EDGE.seq_len)
        materials.prepare(_EDGE, text)
        yield Cluster(stack, folder, materials.model, _EDGE.pace_ms, nodes), materials


def _options(materials: Materials, steps: int) -> list[str]:
    without_layout = (each for each in _EDGE.options if not each.startswith("--stages"))
    return [*without_layout, *materials.options(steps)]


if __name__ == "__main__":
    configure_libraries()
    app()

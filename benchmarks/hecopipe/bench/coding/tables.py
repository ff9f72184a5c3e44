"""Format the coding benchmark's results as Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from statistics import fmean, median

import numpy as np

from hecopipe.bench.coding.stragglers import KINDS
from hecopipe.bench.coding.trials import WORKERS, Trial
from hecopipe.bench.coding.tuning import Cell, Run, Tuned
from hecopipe.bench.runs import markdown_row

_TIMED_STEPS = 200


def markdown(trial: Trial, results: Mapping[Cell, Tuned]) -> str:
    target, seeds = trial.target_loss, len(trial.seeds)
    goal = f"of {target}" if target > 0 else f"{-target} below the first"
    runs = f"the median of {seeds} seeds" if seeds > 1 else "on the one seed that was tuned on"
    lines = [
        f"Virtual time with real gradients: {WORKERS} workers, and one gradient takes 1. Steps and "
        f"time are to a held-out loss {goal}, {runs}. In brackets, the least loss of runs that "
        f"did not reach it in {trial.most_steps} steps."
    ]
    common = [f"SGD at {trial.common_lr}: steps", "time"] if trial.common_lr else []
    header = [
        "s",
        "Scheme",
        "Time per step",
        *common,
        "Best lr, momentum",
        "steps",
        "time",
        "range",
    ]
    for kind in trial.kinds:
        cases = product(sorted(trial.straggler_counts), trial.schemes)
        rows = [
            _row(trial, Cell(kind, s, scheme), tuned)
            for s, scheme in cases
            if (tuned := results.get(Cell(kind, s, scheme).trained_as))
        ]
        lines += _section(f"{KINDS[kind]}, by scheme", *_by_scheme(trial, rows))
        lines += _section(KINDS[kind], header, *rows)
    return "\n".join(lines)


def _section(title: str, header: Sequence[str], *rows: Sequence[str]) -> list[str]:
    return ["", f"### {title}", "", *map(markdown_row, (header, ["---"] * len(header), *rows))]


def _by_scheme(trial: Trial, rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Condense the rows into the docs' table, header first. Each cell has a figure for each s."""
    counts = ", ".join(map(str, sorted(trial.straggler_counts)))
    common = ["Common rate: steps", "Common rate: time"] if trial.common_lr else []
    figures: dict[str, list[list[str]]] = {}
    for _s, scheme, *untuned, _best, steps, time, _range in rows:
        figures.setdefault(scheme, []).append([*untuned, steps, time])
    return [
        [f"s = {counts}", "Time per step", *common, "Tuned: steps", "Tuned: time"],
        *([scheme, *map(", ".join, zip(*each, strict=True))] for scheme, each in figures.items()),
    ]


def _row(trial: Trial, cell: Cell, tuned: Tuned) -> list[str]:
    count = max(trial.most_steps, _TIMED_STEPS)
    clocks = [[0, *(s.ends_at for s in islice(cell.timeline(i), count))] for i in trial.seeds]
    common = _arrival(tuned.common_runs, clocks)[:2] if tuned.common_runs else []
    per_step = fmean(clock[-1] / count for clock in clocks)
    best = f"{tuned.best.lr:.2g}, {tuned.best.momentum}"
    return [
        str(cell.s),
        f"`{cell.scheme}`",
        f"{per_step:.2f}",
        *common,
        best,
        *_arrival(tuned.runs, clocks),
    ]


def _arrival(runs: Sequence[Run], clocks: Sequence[Sequence[float]]) -> list[str]:
    steps = median(run.steps or math.inf for run in runs)
    if steps == math.inf:
        return [f"({median(run.least_loss for run in runs if not run.steps):.2f})", "never", ""]
    times = [
        float(np.interp(run.steps, range(len(clock)), clock)) if run.steps else math.inf
        for run, clock in zip(runs, clocks, strict=True)
    ]
    spread = f"{min(times):.0f}-{max(times):.0f}".replace("inf", "never")
    return [f"{steps:.0f}", f"{median(times):.0f}", spread]

"""SVG plots for a run's report and for the benchmarks. No label holds a user's text."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from hecopipe.emulator.rate import Rate

_MAX_POINTS = 400
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hecopipe",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "font.family": "sans-serif",
    "legend.frameon": False,
}

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Timeline:
    """Hold one value per step, with each step's end in `seconds`. Unmeasured series are empty."""

    seconds: Sequence[float]
    tokens: Sequence[float]
    queue_bytes: Sequence[float] = ()
    activation_bits: Sequence[float] = ()
    gradient_bits: Sequence[float] = ()
    wire_bytes: Sequence[float] = ()
    weight_bits: Sequence[float] = ()

    @classmethod
    def of_metrics(cls, lines: Sequence[Mapping[str, Any]]) -> Timeline:
        names = "seconds", "tokens", "queue_depth", "activation_bits", "gradient_bits", "wire_bytes"
        return cls(*([line.get(name, 0) for line in lines] for name in (*names, "weight_bits")))


def timeline_svg(runs: Mapping[str, Timeline], rate: Rate | None, unit: str = "tokens") -> str:
    """Plot the runs over the first one's duration. `rate` is the emulated channel's, if any."""
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8, 6.4), layout="constrained")
        link, speed, queue, bits = figure.subplots(4, sharex=True)
        first = next(iter(runs.values()))
        end_s = first.seconds[-1]
        if rate:
            times = np.linspace(0, end_s, _MAX_POINTS)
            mbit = [rate.at(each) * 8e-6 for each in times]
            link.fill_between(times, mbit, color="0.85", label="the channel's rate", linewidth=0)
        link.stairs(*_per_second(first, np.multiply(first.wire_bytes, 8e-6)), label="sent")
        for index, (name, run) in enumerate(runs.items()):
            line = {"color": f"C{index}", "baseline": None, "linewidth": 1.3}
            speed.stairs(*_per_second(run, run.tokens), label=name, **line)
            if any(run.queue_bytes):
                queue.stairs(*_averaged(run, np.divide(run.queue_bytes, 1e3)), **line)
        if any(first.weight_bits):
            bits.stairs(*_averaged(first, first.weight_bits), baseline=None, label="weights")
        else:
            bits.stairs(
                *_averaged(first, first.activation_bits), baseline=None, label="activations"
            )
        bits.stairs(
            *_averaged(first, first.gradient_bits), baseline=None, label="gradients", ls="--"
        )
        labels = "Mbit/s", f"{unit}/s", "queue, kB", "bits per value"
        for axes, label in zip((link, speed, queue, bits), labels, strict=True):
            axes.set(ylabel=label, xlim=(0, end_s))
            if axes is queue and len(runs) > 1:
                axes.set_yscale("log")
            else:
                axes.set_ylim(bottom=0)
        for axes in (link, bits, *([speed] if len(runs) > 1 else [])):
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        bits.set_xlabel("seconds of training")
        return _svg(figure)


def loss_svg(
    held_out: Mapping[str, Points], training: Points = (), *, log_time: bool = False
) -> str:
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8, 3), layout="constrained")
        axes = figure.subplots()
        if training:
            groups = np.array_split(np.array(training), min(len(training), _MAX_POINTS))
            axes.plot(*np.transpose([g.mean(axis=0) for g in groups]), "0.7", label="training")
        for name, points in held_out.items():
            shown = [point for point in points if point[0] > 0 or not log_time]
            axes.plot(*np.transpose(shown), marker="o", markersize=3, label=name)
        axes.set(xlabel="seconds of training", ylabel="loss, nats")
        axes.set_xscale("log" if log_time else "linear")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        return _svg(figure)


def _per_second(run: Timeline, amounts: Any) -> tuple[Any, Any]:
    """Return `amounts` per second as the values and edges of at most a few hundred stairs."""
    edges, totals = np.append(0, run.seconds), np.append(0, np.cumsum(amounts))
    kept = np.unique(np.linspace(0, len(edges) - 1, _MAX_POINTS).round().astype(int))
    return np.diff(totals[kept]) / np.maximum(np.diff(edges[kept]), 1e-9), edges[kept]


def _averaged(run: Timeline, levels: Any) -> tuple[Any, Any]:
    return _per_second(run, np.multiply(levels, np.diff(run.seconds, prepend=0)))


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]

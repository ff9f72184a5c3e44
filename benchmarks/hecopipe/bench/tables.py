"""Make the pipeline benchmark's tables and plots from the runs that are in the store so far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import mul
from pathlib import Path
from statistics import mean

from hecopipe.bench.cluster import UNCONSTRAINED
from hecopipe.bench.matrix import ASYNCHRONOUS, CURVE, FIXED_RATES, HEADLINE, LOSSLESS, Matrix
from hecopipe.bench.results import Run, Store
from hecopipe.bench.runs import markdown_row
from hecopipe.bench.systems import ABLATIONS, BASELINES, FIXED, INT8, LABELS, OURS
from hecopipe.bench.workloads import STAGES
from hecopipe.client.plots import loss_svg, timeline_svg
from hecopipe.emulator.rate import Rate

# Computes a figure from a run, its scenario's name and its seed. None means "not measured".
Figure = Callable[[Run, str, int], float | None]
_PLOTTED = (OURS, INT8, "ftpipehd-bbr", "peer-bbr", "peer-cubic")
_ROW_ORDER = (OURS, INT8, "ftpipehd-bbr", "ftpipehd-cubic", "peer-bbr", "peer-cubic", *ABLATIONS)
_TARGET_POINT = 6  # The target loss is this one of the lossless run's ten evaluations.


class Tables:
    def __init__(self, matrix: Matrix, store: Store) -> None:
        self._matrix, self._store = matrix, store
        self._systems = [system for system in LABELS if system in matrix.systems]

    def markdown(self) -> str:
        compared = [system for system in self._systems if system not in ABLATIONS]
        ablated = [OURS, *ABLATIONS] if len(compared) < len(self._systems) else []
        table = partial(self._table, compared)
        sections = {
            "Tokens/s (lowest to highest seed)": table(self._speed, "{:,.0f}", "Tokens/s"),
            "HeCoPipe's tokens/s over each system's": self._ratios(compared),
            "Tokens/s on an unconstrained link": self._table([OURS], self._free_speed, "{:,.0f}"),
            "Share of the limit": table(self._share_of_limit, "{:.0%}"),
            "Held-out loss above fp32, in nats": table(self._excess_loss, "{:+.3f}"),
            "Bits per value": table(_bits, "{:.2f}"),
            "Mean queue on all links, kB": table(self._queue_kb, "{:,.0f}"),
            "Mean queue on all links, messages": table(self._queue_messages, "{:.2f}"),
            "Ablations: tokens/s, all over the same first loops": self._table(
                ablated, self._early_speed, "{:,.0f}"
            ),
            "Fixed rates": self._fixed_rates(),
            f"Time to a held-out loss under {HEADLINE}": self._time_to_loss(),
        }
        return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items() if body)

    def write_plots(self, folder: Path) -> None:
        for name, scenario in self._matrix.scenarios.items():
            runs = {system: self._store.get(name, 0, system) for system in _PLOTTED}
            if runs[OURS]:
                lines = {LABELS[system]: run.timeline for system, run in runs.items() if run}
                (folder / f"{name}.svg").write_text(timeline_svg(lines, scenario.rate), "utf-8")
        curves = {
            LABELS[system]: [(seconds(step), loss) for step, loss in run.curve]
            for system, run, seconds in self._curves()
        }
        if curves:
            (folder / "held-out-loss.svg").write_text(loss_svg(curves, log_time=True), "utf-8")

    def _values(self, system: str, name: str, figure: Figure) -> list[float]:
        seeds = self._matrix.seeds(name, system)
        runs = ((self._store.get(name, seed, system), seed) for seed in seeds)
        values = (figure(run, name, seed) for run, seed in runs if run)
        return [value for value in values if value is not None]

    def _table(self, systems: Sequence[str], figure: Figure, style: str, corner: str = "") -> str:
        def cell(system: str, name: str) -> str:
            values = self._values(system, name, figure)
            if not values:
                return ""
            text, low, high = (style.format(of(values)) for of in (mean, min, max))
            return text if low == high else f"{text} ({low} to {high})"

        return self._by_scenario(systems, cell, corner)

    def _ratios(self, systems: Sequence[str]) -> str:
        def cell(system: str, name: str) -> str:
            ours, theirs = (self._values(each, name, self._speed) for each in (OURS, system))
            return f"{mean(ours) / mean(theirs):.1f}" if ours and theirs and system != OURS else ""

        return self._by_scenario(systems, cell)

    def _by_scenario(
        self, systems: Sequence[str], cell: Callable[[str, str], str], corner: str = ""
    ) -> str:
        names, systems = list(self._matrix.scenarios), sorted(systems, key=_ROW_ORDER.index)
        rows = [[LABELS[system], *(cell(system, name) for name in names)] for system in systems]
        header = [corner, *(f"`{name}`" for name in names)]
        return _markdown(header, [row for row in rows if any(row[1:])])

    def _rate(self, name: str) -> Rate:
        return self._matrix.scenarios[name].rate

    def _speed(self, run: Run, name: str, seed: int) -> float:
        return run.tokens_per_s(self._rate(name))

    def _early_speed(self, run: Run, name: str, seed: int) -> float | None:
        """Return the first seed's tokens/s over the trace's first loops, which every system runs.

        Tensors get cheaper to send as a model learns, so a longer run would look faster.
        """
        return None if seed else self._speed(run.beginning(self._matrix.least_s(name)), name, seed)

    def _free_speed(self, run: Run, name: str, seed: int) -> float | None:
        free = self._store.get(*self._matrix.free_key(name))
        return free.tokens_per_s(UNCONSTRAINED.rate) if free else None

    def _share_of_limit(self, run: Run, name: str, seed: int) -> float | None:
        free_speed, cost = self._free_speed(run, name, seed), self._matrix.workload.bits_per_token
        if not (free_speed and run.timeline.activation_bits):
            return None
        return self._speed(run, name, seed) / run.limit(self._rate(name), free_speed, cost)

    def _excess_loss(self, run: Run, name: str, seed: int) -> float | None:
        lossless = self._store.get(LOSSLESS, seed)
        if not (lossless and lossless.held_out_loss and run.held_out_loss):
            return None
        return run.held_out_loss - lossless.held_out_loss

    def _queue_kb(self, run: Run, name: str, seed: int) -> float | None:
        return self._queue(run, name, [size / 1e3 for size in run.timeline.queue_bytes])

    def _queue_messages(self, run: Run, name: str, seed: int) -> float | None:
        return self._queue(run, name, run.queue_messages)

    def _queue(self, run: Run, name: str, levels: Sequence[float]) -> float | None:
        """Return the mean queue of all links together, from a run's queue per link.

        HeCoPipe may have two more links than a baseline, which carry the tied embeddings.
        """
        swaps_tied = bool(run.timeline.wire_bytes) and self._matrix.workload.spec.full
        links = 2 * (STAGES - 1) + 2 * swaps_tied
        return links * run.mean(self._rate(name), levels) if levels else None

    def _fixed_rates(self) -> str:
        tried = ((rate, self._store.get(FIXED, *rate)) for rate in FIXED_RATES)
        rows = [
            [f"{rate[0]}, {rate[1]}", f"{_bits(run, '', 0):.2f}", f"{excess:+.3f}"]
            for rate, run in tried
            if run and (excess := self._excess_loss(run, "", 0)) is not None
        ]
        return _markdown(["Precision: activations, gradients", "Bits sent", "Above fp32"], rows)

    def _curves(self) -> Iterable[tuple[str, Run, Callable[[float], float]]]:
        """Yield each system, the run with its loss curve, and a function from step to seconds."""
        if HEADLINE not in self._matrix.scenarios:
            return
        curve, timed = self._store.get(CURVE), self._store.get(HEADLINE, 0, OURS)
        if curve and timed:
            yield OURS, curve, timed.seconds_at
        for system in (each for each in self._systems if each in BASELINES):
            is_asynchronous = system.startswith("ftpipehd")
            run = self._store.get(ASYNCHRONOUS) if is_asynchronous else self._store.get(LOSSLESS, 0)
            if run and run.curve and (speeds := self._values(system, HEADLINE, self._speed)):
                yield (
                    system,
                    run,
                    partial(mul, self._matrix.workload.tokens_per_step / mean(speeds)),
                )

    def _time_to_loss(self) -> str:
        lossless = self._store.get(LOSSLESS, 0)
        if not (lossless and lossless.curve):
            return ""
        target, rows = lossless.curve[_TARGET_POINT][1], []
        for system, run, seconds in self._curves():
            steps = run.steps_to_reach(target)
            reached = (f"{steps:.0f}", f"{seconds(steps):,.0f}") if steps else ("never", "never")
            rows.append([LABELS[system], *reached, f"{run.curve[-1][1]:.3f}"])
        return _markdown(["", f"Steps to {target:.3f}", "Seconds", "Loss at the end"], rows)


def _bits(run: Run, name: str, seed: int) -> float | None:
    line = run.timeline
    return mean([*line.activation_bits, *line.gradient_bits]) if line.activation_bits else None


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows) if rows else ()
    return "\n".join(map(markdown_row, lines))

"""The benchmark's tables and plots, from whichever of its runs are in the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import mean

from hecopipe.bench.cluster import UNCONSTRAINED
from hecopipe.bench.matrix import ASYNCHRONOUS, CURVE, FREE, HEADLINE, LOSSLESS, Matrix
from hecopipe.bench.results import Run, Store
from hecopipe.bench.systems import BASELINES, INT8, LABELS, OURS
from hecopipe.client.plots import loss_svg, timeline_svg
from hecopipe.emulator.rate import Rate

# A figure of one run under one scenario's rate, with that seed; None if it was not measured.
Figure = Callable[[Run, Rate, int], float | None]
_PLOTTED = (OURS, INT8, "ftpipehd-bbr", "peer-bbr", "peer-cubic")
_TARGET_POINT = 6  # of the lossless run's ten


class Tables:
    def __init__(self, matrix: Matrix, store: Store) -> None:
        self._matrix, self._store = matrix, store
        self._systems = [system for system in LABELS if system in matrix.systems]

    def markdown(self) -> str:
        sections = {
            "Tokens/s (lowest to highest seed)": self._table(_speed, "{:,.0f}", spread=True),
            "HeCoPipe's tokens/s over each system's": self._ratios(),
            "Share of the limit": self._table(self._share_of_limit, "{:.0%}"),
            "Held-out loss above fp32, in nats": self._table(
                self._excess_loss, "{:+.3f}", spread=True
            ),
            "Bits per value": self._table(_bits, "{:.2f}"),
            "Mean queue on a link, kB": self._table(_queue_kb, "{:,.0f}"),
            "Mean queue on a link, messages": self._table(_queue_messages, "{:.2f}"),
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
            LABELS[system]: [(step * step_s, loss) for step, loss in run.curve]
            for system, run, step_s in self._curves()
        }
        if curves:
            (folder / "held-out-loss.svg").write_text(loss_svg(curves, log_time=True), "utf-8")

    def _values(self, system: str, name: str, figure: Figure) -> list[float]:
        rate = self._matrix.scenarios[name].rate
        runs = ((self._store.get(name, seed, system), seed) for seed in self._matrix.seeds(name))
        values = (figure(run, rate, seed) for run, seed in runs if run)
        return [value for value in values if value is not None]

    def _table(self, figure: Figure, style: str, *, spread: bool = False) -> str:
        def cell(system: str, name: str) -> str:
            values = self._values(system, name, figure)
            text = style.format(mean(values)) if values else ""
            if spread and len(values) > 1:
                text += f" ({style.format(min(values))} to {style.format(max(values))})"
            return text

        return self._by_scenario(cell)

    def _ratios(self) -> str:
        def cell(system: str, name: str) -> str:
            ours, theirs = (self._values(each, name, _speed) for each in (OURS, system))
            return f"{mean(ours) / mean(theirs):.2f}" if ours and theirs and system != OURS else ""

        return self._by_scenario(cell)

    def _by_scenario(self, cell: Callable[[str, str], str]) -> str:
        names = list(self._matrix.scenarios)
        rows = [
            [LABELS[system], *(cell(system, name) for name in names)] for system in self._systems
        ]
        return _markdown(["", *names], [row for row in rows if any(row[1:])])

    def _share_of_limit(self, run: Run, rate: Rate, seed: int) -> float | None:
        free = self._store.get(FREE)
        if not (free and run.timeline.activation_bits):
            return None
        cost = self._matrix.workload.bits_per_token
        return run.tokens_per_s(rate) / run.limit(rate, free.tokens_per_s(UNCONSTRAINED.rate), cost)

    def _excess_loss(self, run: Run, rate: Rate, seed: int) -> float | None:
        lossless = self._store.get(LOSSLESS, seed)
        if not (lossless and lossless.held_out_loss and run.held_out_loss):
            return None
        return run.held_out_loss - lossless.held_out_loss

    def _curves(self) -> Iterable[tuple[str, Run, float]]:
        """Each system, the run that has its loss by step, and its seconds per step."""
        if HEADLINE not in self._matrix.scenarios:
            return
        for system in (each for each in self._systems if each in (OURS, INT8, *BASELINES)):
            key = (CURVE,) if system == OURS else (LOSSLESS, 0)
            run = self._store.get(*((ASYNCHRONOUS,) if system.startswith("ftpipehd") else key))
            if run and (speeds := self._values(system, HEADLINE, _speed)):
                yield system, run, self._matrix.workload.tokens_per_step / mean(speeds)

    def _time_to_loss(self) -> str:
        lossless = self._store.get(LOSSLESS, 0)
        if not lossless:
            return ""
        target, rows = lossless.curve[_TARGET_POINT][1], []
        for system, run, step_s in self._curves():
            steps = run.steps_to_reach(target)
            reached = (f"{steps:.0f}", f"{steps * step_s:,.0f}") if steps else ("never", "never")
            rows.append([LABELS[system], *reached, f"{run.curve[-1][1]:.3f}"])
        return _markdown(["", f"Steps to {target:.3f}", "Seconds", "Loss at the end"], rows)


def _speed(run: Run, rate: Rate, seed: int) -> float:
    return run.tokens_per_s(rate)


def _bits(run: Run, rate: Rate, seed: int) -> float | None:
    line = run.timeline
    return mean([*line.activation_bits, *line.gradient_bits]) if line.activation_bits else None


def _queue_kb(run: Run, rate: Rate, seed: int) -> float | None:
    return run.mean(rate, run.timeline.queue_bytes) / 1e3 if run.timeline.queue_bytes else None


def _queue_messages(run: Run, rate: Rate, seed: int) -> float | None:
    return run.mean(rate, run.queue_messages) if run.queue_messages else None


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows) if rows else ()
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)

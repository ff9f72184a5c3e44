"""The edge benchmark's tables: speed against one device, each stage's time, and time to a loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import mean

from hecopipe.bench.edge.runner import LENGTHS, ONE, TRAINED
from hecopipe.bench.matrix import HEADLINE, LOSSLESS, Matrix
from hecopipe.bench.results import Run, Store
from hecopipe.bench.runs import markdown_row
from hecopipe.bench.systems import LABELS, OF_PRODUCT, OURS
from hecopipe.client.plots import Timeline

_SHARES = {
    "Computing": "busy_share",
    "Waiting for the link": "link_wait_share",
    "Waiting in the bubble": "bubble_share",
    "Coding, meanwhile": "coding_share",
}


class EdgeTables:
    def __init__(self, matrix: Matrix, store: Store) -> None:
        self._matrix, self._store = matrix, store

    def markdown(self) -> str:
        if not (one := self._store.get(ONE)):
            return ""
        line, names = one.timeline, [f"`{name}`" for name in self._matrix.scenarios]
        one_speed = sum(line.tokens[1:]) / (line.seconds[-1] - line.seconds[0])
        losses = "Steps", "Held-out loss", "Above one device's", "Seconds", "Times one device"
        return "\n\n".join(
            [
                _table(["Speed", *names], self._speeds(one_speed)),
                _table(["Scenario", "Stage", *_SHARES], self._shares()),
                _table(["Run", *losses], self._losses(one_speed)),
            ]
        )

    def _runs(self, name: str, system: str) -> list[Run]:
        runs = (self._store.get(name, seed, system) for seed in self._matrix.seeds(name, system))
        return list(filter(None, runs))

    def _tokens_per_s(self, name: str, system: str) -> list[float]:
        """Leave out each run's last step, which is quick since no other overlaps it."""
        rate, runs = self._matrix.scenarios[name].rate, self._runs(name, system)
        if system in OF_PRODUCT:
            runs = [Run(Timeline(r.timeline.seconds[:-1], r.timeline.tokens[:-1])) for r in runs]
        return [run.tokens_per_s(rate) for run in runs]

    def _speeds(self, one_speed: float) -> Iterator[list[str]]:
        scenarios = self._matrix.scenarios
        yield ["One device, tokens/s", *[f"{one_speed:.1f}"] * len(scenarios)]
        for system in self._matrix.systems:
            speeds = [self._tokens_per_s(name, system) for name in scenarios]
            ratios = (_spread([speed / one_speed for speed in each]) for each in speeds)
            yield [f"{LABELS[system]}, times one device", *ratios]
        yield ["HeCoPipe's bits per value", *(_spread(self._bits(name)) for name in scenarios)]

    def _bits(self, name: str) -> list[float]:
        lines = (run.timeline for run in self._runs(name, OURS))
        return [mean([*line.activation_bits, *line.gradient_bits]) for line in lines]

    def _shares(self) -> Iterator[list[str]]:
        for name in self._matrix.scenarios:
            for number, stage in enumerate(s for r in self._runs(name, OURS)[:1] for s in r.stages):
                shares = (f"{stage[key]:.0%}" for key in _SHARES.values())
                yield ["" if number else f"`{name}`", stage["layers"], *shares]

    def _losses(self, one_speed: float) -> Iterator[list[str]]:
        """Take each run's seconds from the timed runs, as those had the processor to themselves."""
        workload, lossless = self._matrix.workload, self._store.get(LOSSLESS)
        if not lossless or not (speeds := self._tokens_per_s(HEADLINE, OURS)):
            return
        target, tokens = lossless.held_out_loss or 0, workload.tokens_per_step
        one_s = workload.steps * tokens / one_speed
        yield ["One device, `fp32`", str(workload.steps), f"{target:.4f}", "", f"{one_s:,.0f}", ""]
        for steps in (round(each * workload.steps) for each in LENGTHS):
            if run := self._store.get(TRAINED, steps):
                loss, seconds = run.held_out_loss or 0, steps * tokens / mean(speeds)
                figures = f"{loss:.4f}", f"{loss - target:+.4f}", f"{seconds:,.0f}"
                gain = f"{one_s / seconds:.2f}" if loss <= target else "not reached"
                yield [f"Four devices, `{HEADLINE}`", str(steps), *figures, gain]


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(f"{each:.2f}" for each in values)
    return f"{mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))

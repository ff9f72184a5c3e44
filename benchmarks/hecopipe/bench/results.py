"""The measurements of one benchmark run, the figures derived from them, and their storage."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hecopipe.client.plots import Timeline
from hecopipe.core.errors import InputError
from hecopipe.emulator.rate import Rate

_SAMPLE_S = 0.1


@dataclass(frozen=True)
class Run:
    timeline: Timeline
    queue_messages: Sequence[float] = ()
    held_out_loss: float | None = None  # after the workload's steps
    curve: Sequence[tuple[float, float]] = ()  # (step, held-out loss)
    split: Sequence[int] = ()
    stages: Sequence[Mapping[str, Any]] = ()  # as in summary.json

    def window(self, rate: Rate) -> tuple[float, float]:
        """Return the start and end, in seconds, of the trace's whole loops after the first step."""
        start, end = self.timeline.seconds[0], self.timeline.seconds[-1]
        return start, start + ((end - start) // rate.period_s * rate.period_s or end - start)

    def beginning(self, seconds: float) -> Run:
        """Return the run cut short at the step that ends `seconds` or more after the first."""
        line = self.timeline
        count = int(np.searchsorted(line.seconds, line.seconds[0] + seconds)) + 1
        return Run(Timeline(line.seconds[:count], line.tokens[:count]))

    def tokens_per_s(self, rate: Rate) -> float:
        return self._per_second(rate, self.timeline.tokens)

    def mean(self, rate: Rate, levels: Sequence[float]) -> float:
        """Return the time-weighted mean of a quantity that has one level in each step."""
        spans = np.diff(self.timeline.seconds, prepend=0)
        return self._per_second(rate, np.multiply(levels, spans).tolist())

    def limit(
        self, rate: Rate, compute_limit: float, cost: Callable[[float, float], float]
    ) -> float:
        """Return the highest tokens/s that the processor and the channel allow, on average.

        At each moment it is the lower of `compute_limit` and what the channel's full rate carries,
        with no allowance for loss or headers. `cost` turns bits per value into bits per token.
        """
        line, limits = self.timeline, []
        for at in np.arange(*self.window(rate), _SAMPLE_S).tolist():
            step = min(int(np.searchsorted(line.seconds, at)), len(line.seconds) - 1)
            per_token = cost(line.activation_bits[step], line.gradient_bits[step])
            limits.append(min(compute_limit, 8 * rate.at(at) / per_token))
        return float(np.mean(limits))

    def seconds_at(self, step: float) -> float:
        ends = [0, *self.timeline.seconds]
        return float(np.interp(step, range(len(ends)), ends))

    def steps_to_reach(self, loss: float) -> float | None:
        for (step_a, loss_a), (step_b, loss_b) in zip(self.curve, self.curve[1:], strict=False):
            if loss_b <= loss < loss_a:
                return step_a + (step_b - step_a) * (loss_a - loss) / (loss_a - loss_b)
        return None

    def _per_second(self, rate: Rate, amounts: Sequence[float]) -> float:
        start, end = self.window(rate)
        before, after = np.interp([start, end], self.timeline.seconds, np.cumsum(amounts))
        return float(after - before) / (end - start)


class Store:
    """Keep each run in a JSON file, written atomically, so that a benchmark can be resumed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, *key: object) -> Run | None:
        if not self._path(key).exists():
            return None
        fields = json.loads(self._path(key).read_text())
        return Run(**fields | {"timeline": Timeline(**fields["timeline"])})

    def put(self, run: Run, *key: object) -> Run:
        partial = self._path(key).with_suffix(".partial")
        partial.write_text(json.dumps(asdict(run)))
        partial.replace(self._path(key))
        return run

    def once(
        self, key: tuple[object, ...], measure: Callable[[], Run], say: Callable[[str], None]
    ) -> Run:
        """Return the stored run, or else announce it, measure it and store it."""
        if run := self.get(*key):
            return run
        say(" ".join(map(str, key)))
        return self.put(measure(), *key)

    def _path(self, key: Sequence[object]) -> Path:
        return self._folder / ("_".join(re.sub(r"[^\w.]+", "-", str(k)) for k in key) + ".json")


def claim_folder(out: Path, settings: str) -> None:
    """Record `settings` in `out`, refusing a folder that holds anything but runs made with them."""
    path = out / "settings.txt"
    is_ours = path.is_file() and path.read_text(errors="replace") == settings
    if not is_ours and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} holds something other than this benchmark: choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    path.write_text(settings)

"""A run's progress on standard error: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import math
import re
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from statistics import fmean, median_low

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from hecopipe.cli.terminal import printable
from hecopipe.client.following import Observer
from hecopipe.schema.status import LOCAL_STEPS_REASON, JobUpdate, StepMetrics, size

_LINE_EVERY_S = 5.0
_RECENT_STEPS = 20
_MAX_TIMES_MEDIAN = 10
_TRANSFER = re.compile(r"\d [kMG]?B of \d")  # the detail changes with each layer and each node


class ProgressDisplay(Observer):
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._recent: deque[StepMetrics] = deque(maxlen=_RECENT_STEPS)
        self._phase, self._printed_at = "", -math.inf
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            self._bar = Progress(
                SpinnerColumn(),
                BarColumn(bar_width=16),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def close(self) -> None:
        with suppress(OSError):
            if self._bar:
                self._bar.stop()

    def on_update(self, update: JobUpdate) -> None:
        job = update.job
        self._recent.extend(update.steps)
        if update.steps:
            done = update.steps[-1].step
            self._show("training", self._describe_steps(job.steps), done, job.steps)
        for note in update.notes:
            self.say(note)
        if job.detail in update.notes:
            self._phase = job.detail
        is_stepping = job.detail == "training" and self._recent
        if is_stepping and not update.steps and job.step < (furthest := self._recent[-1].step):
            text = f"step {job.step}/{job.steps}, catching up with step {furthest}"
            self._show("catching up", text, job.step, job.steps)
        elif job.detail and job.detail != self._phase and not (job.state.is_final or is_stepping):
            phase = "sending" if _TRANSFER.search(job.detail) else job.detail
            self._show(phase, job.detail, job.step, job.steps or None)

    def on_transfer(self, what: str, done_bytes: int, total_bytes: int) -> None:
        text = f"{what} {size(done_bytes)} of {size(total_bytes)}"
        self._show(what, text, done_bytes, total_bytes)

    def _describe_steps(self, steps: int) -> str:
        recent, last = self._recent, self._recent[-1]
        took_s = [b.seconds - a.seconds for a, b in pairwise(recent)] or [last.seconds / last.step]
        # Clip outliers, since one recovery says nothing about the steps to come.
        limit_s = _MAX_TIMES_MEDIAN * median_low(took_s)
        step_s = max(1e-6, fmean(min(each, limit_s) for each in took_s))
        if last.reason == LOCAL_STEPS_REASON:
            step_s = max(1e-6, last.seconds / last.step)
        left = timedelta(seconds=round(max(0, steps - last.step) * step_s))
        speed = fmean(step.tokens for step in recent) / step_s
        return (
            f"step {last.step}/{steps}  loss {last.loss:.3f}  "
            f"{speed:,.0f} {self._unit}/s  {left} left"
        )

    def _show(self, phase: str, text: str, done: int, total: int | None) -> None:
        is_new, self._phase = phase != self._phase, phase
        now = time.monotonic()
        if self._bar:
            self._bar.reset(self._task, description=printable(text), completed=done, total=total)
        elif is_new or done in (1, total) or now - self._printed_at > _LINE_EVERY_S:
            self._printed_at = now
            self.say(text)

    def say(self, text: str) -> None:
        with suppress(OSError):  # a closed terminal or pipe must not prevent the checkpoint
            if self._bar:
                self._bar.console.out(printable(text), highlight=False)
            else:
                print(printable(text), file=sys.stderr, flush=True)

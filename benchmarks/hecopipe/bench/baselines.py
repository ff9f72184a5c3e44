"""Time several baselines at once, each on a channel of its own.

A baseline waits for its channel nearly all the time, so several can share the processor and still
leave most of it idle.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from hecopipe.bench.airlink import Airlink, forward
from hecopipe.bench.ranks import Ranks
from hecopipe.bench.results import Run
from hecopipe.bench.workloads import MIN_STEPS, STAGES, Workload
from hecopipe.client.plots import Timeline
from hecopipe.emulator.scenario import Scenario

_MAX_LOAD = 0.4
# This is more than cubic has been seen to carry at 5% loss, over all six flows together.
_LOSSY_CUBIC_MBIT = 7.0


@dataclass(frozen=True)
class Trial:
    module: str
    tcp: str
    scenario: Scenario
    least_s: float
    seed: int
    on_done: Callable[[Run], object]

    @property
    def most_mbit(self) -> float:
        mbit = self.scenario.rate.mean_mbit
        is_lossy_cubic = self.tcp == "cubic" and self.scenario.loss >= 0.05
        return min(mbit, _LOSSY_CUBIC_MBIT) if is_lossy_cubic else mbit


class _Running:
    def __init__(self, trial: Trial, outer: ExitStack, orders: dict[str, Any]) -> None:
        self.trial, self.stack, self._zero = trial, outer.enter_context(ExitStack()), 0.0
        air = Airlink(trial.scenario, STAGES, trial.tcp, trial.seed)
        self.air = self.stack.enter_context(closing(air))
        self._ranks = Ranks(self.stack, trial.module, air, seed=trial.seed, **orders)

    def start(self) -> None:
        self._zero = time.monotonic()
        self.air.network.begin(self._zero)
        self._ranks.start()

    def is_done(self) -> bool:
        """Return whether the run covers enough whole loops of the trace, and enough steps.

        An asynchronous pipeline needs as many steps as it has in flight.
        """
        ends, period_s = self._ranks.step_ends(), self.trial.scenario.rate.period_s
        steps = STAGES if self.trial.module == "ftpipehd" else MIN_STEPS
        if len(ends) <= steps:
            return False
        whole_s = (ends[-1] - ends[0]) // period_s * period_s
        return whole_s >= max(self.trial.least_s, ends[steps] - ends[0])

    def result(self, tokens_per_step: int) -> Run:
        ends = np.array(self._ranks.step_ends())
        edges, queued = np.append(self._zero, ends), self._ranks.events("queued")
        queue_bytes, queue_messages = (_mean_queue(queued, edges, f) for f in (float, np.sign))
        timeline = Timeline(
            (ends - self._zero).tolist(), [tokens_per_step] * len(ends), queue_bytes
        )
        return Run(timeline, queue_messages)


def run_trials(
    trials: Sequence[Trial], workload: Workload, free_tokens_per_s: float, /, **orders: Any
) -> None:
    """Run all trials, as many at once as the processor and the memory allow.

    `free_tokens_per_s` is the processor's speed on an unconstrained link.
    """
    most_mbit = _MAX_LOAD * free_tokens_per_s * workload.bits_per_token(32, 32) / 1e6
    most_at_once = psutil.virtual_memory().available // workload.baseline_bytes
    waiting = sorted(trials, key=lambda trial: trial.most_mbit)  # The slowest start first.
    running: list[_Running] = []
    starting: Future[_Running] | None = None

    def has_room() -> bool:
        mbit = waiting[0].most_mbit + sum(each.trial.most_mbit for each in running)
        return not running or (mbit <= most_mbit and len(running) < most_at_once)

    def has_news() -> bool:
        return bool(starting and starting.done()) or any(each.is_done() for each in running)

    # Namespaces and processes come and go on another thread, so that no packet waits for them.
    with ExitStack() as stack, ThreadPoolExecutor(1) as helper:
        while waiting or running or starting:
            if waiting and not starting and has_room():
                starting = helper.submit(_Running, waiting.pop(0), stack, orders)
            forward([each.air for each in running], has_news, ask_every_s=0.5)
            for each in [each for each in running if each.is_done()]:
                running.remove(each)
                each.trial.on_done(each.result(workload.tokens_per_step))
                helper.submit(each.stack.close)
            if starting and starting.done():
                running.append(starting.result())
                running[-1].start()
                starting = None


def _mean_queue(events: Sequence[dict[str, float]], edges: Any, weigh: Any) -> list[float]:
    """Return the mean queue per link in each interval between two consecutive `edges`."""
    if not events:
        return []
    times = np.array([each["at"] for each in events])
    changes = np.array([weigh(each["queued"]) for each in events])
    integrals = np.maximum(edges[:, None] - times, 0) @ changes
    return [float(each) for each in np.diff(integrals) / np.diff(edges) / (2 * (STAGES - 1))]

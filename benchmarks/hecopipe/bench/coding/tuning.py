"""Find a scheme's best setting under one kind of straggling, and its steps to the target loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from hecopipe.bench.coding.stragglers import Stragglers
from hecopipe.bench.coding.timeline import Timeline
from hecopipe.bench.coding.trials import WORKERS, Setting, Trial
from hecopipe.gradcode.schemes import make_scheme
from hecopipe.schema.spec import SchemeName

if TYPE_CHECKING:
    from hecopipe.bench.coding.tasks import Task

_FIRST_MOMENTUM = 0.6


class Cell(NamedTuple):
    """One experiment: a kind of straggling, the number of stragglers, and a scheme."""

    kind: str
    s: int
    scheme: SchemeName

    @property
    def trained_as(self) -> Cell:
        """The cell whose training this one shares. Exact schemes always take dgd's steps."""
        if self.scheme not in ("dgd", "gc-fr", "gc-cr"):
            return self
        return Cell("fixed" if self.kind == "fixed" else "none", 0, "dgd")

    def timeline(self, seed: int) -> Timeline:
        delays = Stragglers(self.kind, self.s, seed)
        return Timeline(make_scheme(self.scheme, WORKERS, self.s), delays.duration)


@dataclass(frozen=True)
class Run:
    steps: float | None  # the interpolated steps to the target loss, or None if it was not reached
    least_loss: float


@dataclass(frozen=True)
class Tuned:
    best: Setting
    tried: int
    runs: list[Run]
    common_runs: list[Run]


def tune(trial: Trial, task: Task, cell: Cell) -> Tuned:
    arrived: dict[tuple[Setting, int], Run] = {}

    def run_at(setting: Setting, seed: int, most: int) -> Run:
        run = arrived.get((setting, seed)) or _run(trial, task, cell, setting, seed, most)
        if run.steps or most == trial.most_steps:
            arrived[setting, seed] = run
        return run

    def cost(setting: Setting, to_beat: float) -> float:
        """Return the mean steps to the target. Runs that miss it rank by their lowest loss."""
        # A run stops once it is slower than the best setting, or 30% slower with several seeds.
        limit = min(to_beat * (1.3 if len(trial.tuning_seeds) > 1 else 1), trial.most_steps)
        most = math.ceil(limit / trial.steps_per_evaluation) * trial.steps_per_evaluation
        costs: list[float] = []
        for seed in trial.tuning_seeds:
            run = run_at(setting, seed, most)
            costs.append(run.steps or trial.most_steps + run.least_loss)
            if sum(costs) > to_beat * len(trial.tuning_seeds):
                return math.inf
        return fmean(costs)

    def runs_at(setting: Setting) -> list[Run]:
        return [run_at(setting, seed, trial.most_steps) for seed in trial.seeds]

    best, tried = climb(trial, cost)
    common_runs = runs_at(Setting(trial.common_lr, None)) if trial.common_lr else []
    return Tuned(best, tried, runs_at(best), common_runs)


def climb(trial: Trial, cost: Callable[[Setting, float], float]) -> tuple[Setting, int]:
    """Hill-climb the grid of settings, and return the best one and the number that were tried.

    Every scheme starts from the same setting. The search ends when no neighbour is better.
    """

    def setting(place: tuple[int, int]) -> Setting:
        return Setting(trial.first_lr * trial.lr_factor ** place[0], trial.momenta[place[1]])

    best = 0, trial.momenta.index(_FIRST_MOMENTUM)
    costs = {best: cost(setting(best), math.inf)}
    while True:
        near = ((best[0] + a, best[1] + b) for a, b in ((-1, 0), (1, 0), (0, -1), (0, 1)))
        new = [each for each in near if each not in costs and 0 <= each[1] < len(trial.momenta)]
        if not new:
            return setting(best), len(costs)
        costs[new[0]] = cost(setting(new[0]), costs[best])
        best = min(costs, key=costs.__getitem__)


def _run(trial: Trial, task: Task, cell: Cell, setting: Setting, seed: int, most: int) -> Run:
    from hecopipe.bench.coding.replay import replay

    rows, every = task.rows(seed, skewed=cell.kind == "fixed"), trial.steps_per_evaluation
    previous = least = task.first_loss
    target = trial.target_loss + (task.first_loss if trial.target_loss < 0 else 0)
    for number, _ in enumerate(replay(task, islice(cell.timeline(seed), most), rows, setting), 1):
        if number % every:
            continue
        loss = task.held_out_loss()
        if loss <= target:
            return Run(number - every * (target - loss) / (previous - loss), loss)
        previous, least = loss, min(least, loss)
    return Run(None, least)

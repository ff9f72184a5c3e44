"""When to look for a better plan in mid-run, and whether one is worth moving to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.plan import Plan

# A window outlasts a radio fade, or a walk around the room.
WINDOW_S = 30.0
_MAX_DOUBLINGS = 3
_MIN_STEPS = 3
_CHANGE = 1.4
_MIN_GAIN = 1.1
_MIN_PAYBACK = 2.0
_TRAINED_BITS = 3 * 32  # a weight and AdamW's two moments


class Drift:
    """Detects a lasting change of speed, by comparing each window of steps with the first."""

    def __init__(self, false_alarms: int = 0) -> None:
        """Double the window for each false alarm, since measuring again stops the pipeline."""
        self.false_alarms = false_alarms
        self._window_s = WINDOW_S * 2 ** min(false_alarms, _MAX_DOUBLINGS)
        self._usual: Mapping[str, float] | None = None
        self._sums: dict[str, float] = {}
        self._seconds, self._tokens, self._steps = 0.0, 0, 0
        self._changed_before: set[str] = set()
        self.changed: set[str] = set()  # for two windows in a row

    def add(self, tokens: int, step_s: float, compute_s: Mapping[str, float]) -> None:
        times = {"the pipeline": step_s} | {f"node {name}": s for name, s in compute_s.items()}
        self._sums = {what: self._sums.get(what, 0.0) + s for what, s in times.items()}
        self._seconds += step_s
        self._tokens += tokens
        self._steps += 1
        if self._seconds < self._window_s or self._steps < _MIN_STEPS:
            return
        window = {what: s / max(1, self._tokens) for what, s in self._sums.items()}
        self._sums, self._seconds, self._tokens, self._steps = {}, 0.0, 0, 0
        usual = self._usual = self._usual or window
        changed = {k for k, s in window.items() if not usual[k] / _CHANGE < s < usual[k] * _CHANGE}
        self.changed |= changed & self._changed_before
        self._changed_before = changed


@dataclass(frozen=True)
class MoveDecision:
    moves: bool
    reason: str


def judge_move(
    problem: Problem, now: Plan, then: Plan, steps_left: int, load_s: float, trained_share: float
) -> MoveDecision:
    """Decide whether the plan `then` repays the time to move weights and to load (`load_s`).

    `trained_share` is the size of a block's trained weights, relative to the whole block.
    """
    now_s, then_s = step_seconds(problem, now), step_seconds(problem, then)
    if now_s < _MIN_GAIN * then_s:
        return MoveDecision(False, "no other plan is clearly faster")
    saved_s = steps_left * (now_s - then_s)
    cost_s = load_s + _moving_seconds(problem, now, then, trained_share)
    figures = f"would save about {saved_s:,.0f} s, and takes about {cost_s:,.0f} s to set up"
    return MoveDecision(saved_s > _MIN_PAYBACK * cost_s, f"a new plan {figures}")


def _moving_seconds(problem: Problem, now: Plan, then: Plan, trained_share: float) -> float:
    weights = problem.weights
    parts = [(_owner(now, b), _owner(then, b), weights.block) for b in range(weights.blocks)]
    if problem.full:
        for end, values in ((0, weights.embedding), (-1, weights.head)):
            parts.append((now.segments[end].node, then.segments[end].node, values))
    return sum(
        problem.transfer_s(source, target, values * trained_share * _TRAINED_BITS)
        for source, target, values in parts
        if source != target
    )


def _owner(plan: Plan, block: int) -> str:
    return next(each.node for each in plan.segments if each.start <= block < each.end)

"""Forecasting the layouts that have several replicas of the model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.search import NoRoomError, best_plan
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.forecast import LayoutForecast, Placement
from hecopipe.schema.plan import PathSpeed, Plan, Segment
from hecopipe.schema.spec import WORKER_PASS_TOKENS, TrainSpec
from hecopipe.schema.status import size

Groups = Sequence[Sequence[str]]  # each replica's nodes

# Per trained value and worker: the bits sent both ways on a slow link, and the seconds of coding.
_WORKER_BITS, _WORKER_VALUE_S = 5.0, 4e-8
_REQUEST_S = 0.02
# The weight, its gradient, two moments, and the versions that workers have.
_SCHEDULER_VALUE_BYTES = 32
# Local steps have learned about as much from a token as exact ones: docs/benchmarks/replicas.md.
# The rest is for the last round of averaging, during which nobody trains.
_LOCAL_TOKEN_WORTH = 0.95


@dataclass(frozen=True)
class ReplicaForecaster:
    """Forecasts replicas whose links to each other and to the scheduler all share one channel."""

    problem: Problem
    spec: TrainSpec
    uplinks: Mapping[str, PathSpeed]
    scheduler_bytes: int

    def coded(self, groups: Groups) -> LayoutForecast:
        """Forecast steps that wait for every replica, as under `dgd`."""
        return self._forecast("workers" if len(groups[0]) == 1 else "replicas", groups)

    def local(self, groups: Groups) -> LayoutForecast:
        return self._forecast("local steps", groups)

    def _forecast(self, kind: str, groups: Groups) -> LayoutForecast:
        problem, is_local = self.problem, kind == "local steps"
        if (need := _SCHEDULER_VALUE_BYTES * self._trained_values) > self.scheduler_bytes:
            has = size(self.scheduler_bytes)
            return LayoutForecast(
                kind, obstacle=f"the scheduler would need {size(need)} and has {has}"
            )
        own = replace(
            problem,
            rows=math.ceil(problem.rows / len(groups)),
            paths={
                k: replace(p, rate_mbit=p.rate_mbit / len(groups)) for k, p in problem.paths.items()
            },
            staleness=0,
            may_lag=False,
            takes_local_steps=is_local,
        )
        try:
            plans = [self._plan(own, names) for names in groups]
        except NoRoomError as error:
            return LayoutForecast(kind, obstacle=error.need)
        needs = {name: own.memory_bytes(plan, name) for plan in plans for name in plan.nodes}
        if short := problem.short_of(needs):
            return LayoutForecast(kind, obstacle=problem.explain(needs, next(iter(short))))
        layers = {n: p.layers_of(n) if len(p.nodes) > 1 else "all" for p in plans for n in p.nodes}
        places = tuple(place(problem, name, layers[name], need) for name, need in needs.items())
        found = LayoutForecast(kind, places=places, replicas=len(groups))
        steps_s, exchange_s = _steps_s(own, plans), self._exchange_s(groups)
        if not is_local:
            return replace(found, tokens_per_s=problem.step_tokens / (max(steps_s) + exchange_s))
        # Pipelines leave the channel to their own tensors for as long as a round has taken.
        round_s, spec = exchange_s * min(len(groups[0]), 2), self.spec
        # A worker has two changes under way, and stops at the bound on its drift.
        steps_s = [max(each, 2 * round_s / spec.max_drift_steps) for each in steps_s]
        return replace(
            found,
            tokens_per_s=sum(problem.step_tokens / len(groups) / each for each in steps_s),
            local_steps=max(math.ceil(round_s / min(steps_s)), spec.min_local_steps),
            token_worth=_LOCAL_TOKEN_WORTH,
        )

    @property
    def _trained_values(self) -> int:
        return self.problem.trained_values(Plan.whole(self.problem.weights.blocks).segments)

    def _plan(self, own: Problem, names: Sequence[str]) -> Plan:
        if len(names) == 1 and not own.takes_local_steps:
            # Such a worker has no optimizer state, but its updates take about as much memory.
            whole = Segment(names[0], 0, own.weights.blocks, embeds=True, head=True)
            passes = math.ceil(own.rows / max(1, WORKER_PASS_TOKENS // own.seq_len))
            return Plan((whole,), passes, own.recompute, bool(own.nodes[names[0]].budget_bytes))
        split = dict(zip(names, self.spec.split, strict=True)) if self.spec.split else None
        microbatches = self.spec.microbatches and min(self.spec.microbatches, own.rows)
        return best_plan(replace(own, nodes={n: own.nodes[n] for n in names}), split, microbatches)

    def _exchange_s(self, groups: Groups) -> float:
        """Return the seconds in which all replicas get new weights and send a vector back."""
        spec, paths = self.spec, [self.uplinks[name] for names in groups for name in names]
        bits = 2 * spec.target_bits(backward=True) if spec.codec != "adaptive" else _WORKER_BITS
        value_s = sum(_WORKER_VALUE_S + bits * 1e-6 / path.rate_mbit for path in paths)
        values = self._trained_values / len(groups[0])
        return _REQUEST_S + max(path.rtt_s for path in paths) + values * value_s


def place(problem: Problem, name: str, layers: str, need_bytes: int) -> Placement:
    node = problem.nodes[name]
    return Placement(name, layers, need_bytes, node.room_bytes, node.idle_bytes)


def _steps_s(own: Problem, plans: Sequence[Plan]) -> list[float]:
    """Return each replica's seconds a step. Nodes on one machine share its cores."""
    machine_s = defaultdict[str, float](float)
    for plan in plans:
        tokens = own.step_tokens / plan.microbatches
        for segment in plan.segments:
            node = own.nodes[segment.node]
            seconds = plan.microbatches * own.compute_s(segment, tokens, plan.recompute)
            machine_s[node.machine] += seconds / node.slots
    return [
        max(step_seconds(own, plan), *(machine_s[own.nodes[name].machine] for name in plan.nodes))
        for plan in plans
    ]

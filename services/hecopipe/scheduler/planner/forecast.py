"""Forecasting the speed and the memory of each layout: one device, a pipeline, or workers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.search import NoRoomError, best_plan
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.forecast import Forecast, LayoutForecast, Placement
from hecopipe.schema.plan import PathSpeed, Plan, Segment
from hecopipe.schema.spec import WORKER_PASS_TOKENS, TrainSpec
from hecopipe.schema.status import size

# A smaller speed-up is within the forecast's error, so the simpler layout is kept.
_GAIN = 1.15
_SHORT_PIPELINE = 4
# Per trained value and worker: the bits sent both ways on a slow link, and the seconds of coding.
_WORKER_BITS, _WORKER_VALUE_S = 5.0, 4e-8
_REQUEST_S = 0.02
# The weight, its gradient, two moments, and the versions that workers have.
_SCHEDULER_VALUE_BYTES = 32


def compare(
    problem: Problem,
    spec: TrainSpec,
    stages: Sequence[str],
    uplinks: Mapping[str, PathSpeed],
    scheduler_bytes: int,
) -> Forecast:
    """Forecast each layout, given the nodes that can be `stages` and the workers' `uplinks`."""
    alone = [_pipeline(problem, spec, [name], "one device") for name in stages]
    ways = sorted(alone, key=lambda way: -way.tokens_per_s)[:1]
    if len(stages := stages[: spec.wanted_stages or problem.weights.blocks]) > 1:
        ways.append(_best_pipeline(problem, spec, stages))
    if len(uplinks) > bool(stages):
        ways.append(_workers(problem, spec, uplinks, scheduler_bytes))
    if not ways:
        return Forecast((), "")
    best = ways[0]
    for way in ways[1:]:
        if way.tokens_per_s > _GAIN * best.tokens_per_s:
            best = way
    return Forecast(tuple(ways), best.kind if best.tokens_per_s else "")


def _best_pipeline(problem: Problem, spec: TrainSpec, names: Sequence[str]) -> LayoutForecast:
    """Forecast the best pipeline. Links share a channel, so the faster half may beat all nodes."""
    best = _pipeline(problem, spec, names, "pipeline")
    while len(names) > _SHORT_PIPELINE and not (spec.wanted_stages or spec.pipeline):
        by_speed = sorted(names, key=lambda name: problem.nodes[name].block_s)
        names = [name for name in names if name in by_speed[: math.ceil(len(names) / 2)]]
        shorter = _pipeline(problem, spec, names, "pipeline")
        if shorter.tokens_per_s > _GAIN * best.tokens_per_s:
            best = shorter
    return best


def _pipeline(problem: Problem, spec: TrainSpec, names: Sequence[str], kind: str) -> LayoutForecast:
    problem = replace(problem, nodes={name: problem.nodes[name] for name in names})
    split = dict(zip(names, spec.split, strict=True)) if len(spec.split) == len(names) else None
    try:
        plan = best_plan(problem, split, spec.microbatches)
    except NoRoomError as error:
        return LayoutForecast(kind, obstacle=error.need)
    needs = {name: problem.memory_bytes(plan, name) for name in plan.nodes}
    places = tuple(_place(problem, name, plan.layers_of(name), needs[name]) for name in needs)
    tokens_per_s = problem.step_tokens / step_seconds(problem, plan)
    return LayoutForecast(kind, tokens_per_s, places, plan=plan)


def _workers(
    problem: Problem, spec: TrainSpec, uplinks: Mapping[str, PathSpeed], scheduler_bytes: int
) -> LayoutForecast:
    """Forecast workers whose every step waits for all of them, as under `dgd`."""
    rows = math.ceil(problem.rows / len(uplinks))
    passes = math.ceil(rows / max(1, WORKER_PASS_TOKENS // problem.seq_len))
    own = replace(problem, rows=rows)
    trained = problem.trained_values(Plan.whole(problem.weights.blocks).segments)
    if (need := _SCHEDULER_VALUE_BYTES * trained) > scheduler_bytes:
        obstacle = f"the scheduler would need {size(need)} and has {size(scheduler_bytes)}"
        return LayoutForecast("workers", obstacle=obstacle)
    needs, compute_s = {}, {}
    for name in uplinks:
        whole = Segment(name, 0, problem.weights.blocks, embeds=True, head=True)
        plan = Plan((whole,), passes, problem.recompute, bool(problem.nodes[name].budget_bytes))
        # A worker has no optimizer state, but its weight updates take about as much memory.
        needs[name] = own.memory_bytes(plan, name)
        compute_s[name] = passes * own.compute_s(whole, own.step_tokens / passes, plan.recompute)
    if short := problem.short_of(needs):
        return LayoutForecast("workers", obstacle=problem.explain(needs, next(iter(short))))
    shared_s: dict[str, float] = defaultdict(float)
    for name, seconds in compute_s.items():
        shared_s[problem.nodes[name].machine] += seconds / problem.nodes[name].slots
    bits = 2 * spec.target_bits(backward=True) if spec.codec != "adaptive" else _WORKER_BITS
    step_s = max(*compute_s.values(), *shared_s.values()) + _REQUEST_S
    step_s += max(path.rtt_s for path in uplinks.values())
    step_s += trained * sum(_WORKER_VALUE_S + bits * 1e-6 / p.rate_mbit for p in uplinks.values())
    places = tuple(_place(problem, name, "all", need) for name, need in needs.items())
    return LayoutForecast("workers", problem.step_tokens / step_s, places)


def _place(problem: Problem, name: str, layers: str, need_bytes: int) -> Placement:
    node = problem.nodes[name]
    return Placement(name, layers, need_bytes, node.room_bytes, node.idle_bytes)

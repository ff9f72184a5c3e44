"""Forecasting the speed and the memory of each layout: one device, a pipeline, or replicas."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import median

from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.replica_forecast import Groups, ReplicaForecaster, place
from hecopipe.scheduler.planner.search import NoRoomError, best_plan
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.forecast import Forecast, LayoutForecast
from hecopipe.schema.plan import PathSpeed
from hecopipe.schema.spec import TrainSpec

# A smaller speed-up is within the forecast's error, so the simpler layout is kept.
_GAIN = 1.05
# Overlapped steps have needed more tokens for the same loss: docs/benchmarks/pipelines.md.
_STALE_TOKEN_WORTH = 0.9
_SHORT_PIPELINE = 4
_WEAK_TIMES = 1.5  # the median node's time for a block
_MAX_STAGE_COUNTS = 2  # for replicas: longer pipelines than the first few that fit only lose
_ASSUMED_STEPS = 1000
_MIN_LOCAL_RUN_S, _MIN_ROUNDS, _MAX_LOCAL_LR = 120.0, 10, 2e-3


def compare(
    problem: Problem,
    spec: TrainSpec,
    stages: Sequence[str],
    uplinks: Mapping[str, PathSpeed],
    scheduler_bytes: int,
    workers: Sequence[str] | None = None,
    steps: int | None = None,
) -> Forecast:
    """Forecast each layout, simplest first, for a run of `steps` if that is known.

    `stages` and `workers` are the nodes that can be those; by default all `uplinks` are workers.
    """
    workers = list(uplinks if workers is None else workers)
    steps = steps or spec.steps or _ASSUMED_STEPS
    forecaster = ReplicaForecaster(problem, spec, uplinks, scheduler_bytes)
    if spec.local_steps or spec.has_pipelined_workers:
        size, names = spec.wanted_stages or 1, stages if spec.has_pipelined_workers else workers
        groups = [names[i : i + size] for i in range(0, spec.wanted_nodes or 0, size)]
        way = (forecaster.local if spec.local_steps else forecaster.coded)(groups)
        return Forecast((way,), way.kind if way.tokens_per_s else "")
    alone = [_pipeline(problem, spec, [name], "one device") for name in stages]
    ways = sorted(alone, key=lambda way: -way.tokens_per_s)[:1]
    if len(in_line := stages[: spec.wanted_stages or problem.weights.blocks]) > 1:
        ways.append(_best_pipeline(problem, spec, in_line))
    singles = [[[name] for name in names] for names in _without_weak(problem, spec, workers)]
    if len(workers) > bool(stages):
        ways.append(_best(map(forecaster.coded, singles)))
    if len(uplinks) > 1 and not spec.has_layout:
        linked = [name for name in stages if name in uplinks]
        pipelines = _pipelines(problem, linked, forecaster.coded)
        ways += [_best(pipelines.values())] if pipelines else []
        # Local steps are not exact, so are only worth it where the exact ways take a while.
        best_speed = max((way.tokens_per_s for way in ways), default=0.0)
        is_long = steps * problem.step_tokens > _MIN_LOCAL_RUN_S * best_speed
        if problem.may_take_local_steps and is_long:
            local = map(forecaster.local, [*singles * (len(workers) > 1), *pipelines])
            proven = [way for way in local if way.places and _is_like_measured(way, spec, steps)]
            ways += [_best(proven)] if proven else []
    if not ways:
        return Forecast((), "")
    best = _best(ways)
    return Forecast(tuple(ways), best.kind if best.tokens_per_s else "")


def _is_like_measured(way: LayoutForecast, spec: TrainSpec, steps: int) -> bool:
    """Return whether a run is like those in docs/benchmarks/replicas.md, where local steps paid."""
    has_rounds = steps >= _MIN_ROUNDS * way.local_steps
    return has_rounds and spec.peak_lr * math.sqrt(way.replicas) <= _MAX_LOCAL_LR


def _best(ways: Iterable[LayoutForecast]) -> LayoutForecast:
    """Return the first, unless a later one would reach a loss clearly sooner."""
    best, *others = ways
    for way in others:
        if way.progress > _GAIN * best.progress:
            best = way
    return best


def _without_weak(problem: Problem, spec: TrainSpec, names: Sequence[str]) -> Iterator[list[str]]:
    """Yield the nodes, and then, unless their number is asked for, those that are not weak."""
    yield list(names)
    if len(names) > 2 and not spec.has_layout:
        usual_s = median(problem.nodes[name].block_s for name in names)
        strong = [name for name in names if problem.nodes[name].block_s < _WEAK_TIMES * usual_s]
        if 1 < len(strong) < len(names):
            yield strong


def _pipelines(
    problem: Problem,
    names: Sequence[str],
    forecast: Callable[[Groups], LayoutForecast],
) -> dict[tuple[tuple[str, ...], ...], LayoutForecast]:
    """Forecast the shortest pipelines that fit, dealing the nodes out so that all are as fast."""
    by_speed, found = sorted(names, key=lambda name: problem.nodes[name].block_s), {}
    for size in range(2, min(len(names) // 2, problem.weights.blocks) + 1):
        count = min(len(names) // size, problem.rows)
        hands = (by_speed[i * count : (i + 1) * count][:: (-1) ** i] for i in range(size))
        if count > 1 and (way := forecast(groups := tuple(zip(*hands, strict=True)))).places:
            found[groups] = way
        if len(found) == _MAX_STAGE_COUNTS:
            break
    return found


def _best_pipeline(problem: Problem, spec: TrainSpec, names: Sequence[str]) -> LayoutForecast:
    """Forecast the best pipeline. Links share a channel, so the faster half may beat all nodes."""
    choices = list(_without_weak(problem, spec, names))
    while len(names) > _SHORT_PIPELINE and not (spec.wanted_stages or spec.pipeline):
        by_speed = sorted(names, key=lambda name: problem.nodes[name].block_s)
        names = [name for name in names if name in by_speed[: math.ceil(len(names) / 2)]]
        choices.append(names)
    return _best(_pipeline(problem, spec, each, "pipeline") for each in choices)


def _pipeline(problem: Problem, spec: TrainSpec, names: Sequence[str], kind: str) -> LayoutForecast:
    problem = replace(problem, nodes={name: problem.nodes[name] for name in names})
    split = dict(zip(names, spec.split, strict=True)) if len(spec.split) == len(names) else None
    try:
        plan = best_plan(problem, split, spec.microbatches)
    except NoRoomError as error:
        return LayoutForecast(kind, obstacle=error.need)
    needs = {name: problem.memory_bytes(plan, name) for name in plan.nodes}
    places = tuple(place(problem, name, plan.layers_of(name), needs[name]) for name in needs)
    tokens_per_s = problem.step_tokens / step_seconds(problem, plan)
    worth = _STALE_TOKEN_WORTH if plan.staleness else 1.0
    return LayoutForecast(kind, tokens_per_s, places, plan=plan, token_worth=worth)

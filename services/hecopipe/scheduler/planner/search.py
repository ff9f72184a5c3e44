"""Choosing a plan: first the order of the nodes and the cuts, then the microbatch schedule."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise, permutations, product

from hecopipe.core.errors import HecopipeError
from hecopipe.scheduler.planner.cuts import balanced_split, plan_for
from hecopipe.scheduler.planner.problem import Problem
from hecopipe.scheduler.planner.timing import step_seconds
from hecopipe.schema.plan import Plan

_ALL_ORDERS_UP_TO, _ALL_REVERSALS_UP_TO = 4, 8
_PROMISING_REVERSALS = 3
# Smaller speed-ups are within the cost model's error, so the simpler plan is kept.
_ORDER_GAIN, _SCHEDULE_GAIN = 1.05, 1.02
# A stale gradient is worth a little less, and a shared head is one more link to fade.
_STALE_GAIN, _SHARED_HEAD_GAIN = 1.08, 1.02
# Large microbatches take so much of a step to come round that they leave no slack for a fade.
_SLACK_GAIN = 1.08
_FADE_DEPTH = 20  # a radio's rate may fall by this factor
_MAX_MICROBATCHES_PER_STAGE = 8
# From this hidden size on, returning freed memory to the system (`frugal`) costs little time.
_WIDE = 1536


class NoRoomError(HecopipeError):
    """The model does not fit in the nodes' memory. `need` gives the figures."""

    def __init__(self, need: str) -> None:
        way_out = "Add a device, lower --seq-len, or use LoRA with --frozen int4"
        super().__init__(f"the model does not fit: {need}. {way_out}")
        self.need = need


def best_plan(
    problem: Problem, split: Mapping[str, int] | None = None, microbatches: int | None = None
) -> Plan:
    """Return the fastest plan that fits, keeping to `split` (and its order) and `microbatches`.

    A given split is tried even if memory seems short, though not beyond a node's budget.
    """
    chosen = split or _best_split(problem, microbatches)
    best = _best_schedule(problem, chosen, microbatches, is_given=bool(split))
    if len(chosen) == 1:
        return best
    variants = [(False, 1)] * problem.may_lag + [(True, problem.staleness)] * problem.may_share_head
    variants += [(True, 1)] * (problem.may_lag and problem.may_share_head)
    best_cost = _cost(problem, best)
    for shares_head, staleness in variants:
        variant = replace(problem, shares_head=shares_head, staleness=staleness)
        if shares_head:
            chosen = split or balanced_split(variant, list(chosen), microbatches)
        with suppress(NoRoomError):
            plan = _best_schedule(variant, chosen, microbatches, is_given=False)
            if (cost := _cost(problem, plan)) < best_cost:
                best, best_cost = plan, cost
    return best


def _cost(problem: Problem, plan: Plan) -> float:
    """Return a step's seconds, raised for the drawbacks that the simulation does not show."""
    seconds = step_seconds(problem, plan)
    is_coarse = plan.microbatches * plan.slices < 2 * len(plan.nodes)
    if plan.staleness and is_coarse and _may_fade(problem, plan, seconds):
        seconds *= _SLACK_GAIN
    return seconds * _STALE_GAIN**plan.staleness * _SHARED_HEAD_GAIN**plan.shares_head


def _best_schedule(
    problem: Problem, split: Mapping[str, int], microbatches: int | None, *, is_given: bool
) -> Plan:
    counts = [microbatches] if microbatches else _microbatch_counts(problem.rows, len(split))

    def plans(counts: Sequence[int], depths: Sequence[int], recompute: bool) -> list[Plan]:
        recompute = recompute or problem.recompute
        # Slices help only once whole rows are too few.
        shapes = [(count, problem.slice_counts[0]) for count in counts]
        shapes += [(counts[-1], slices) for slices in problem.slice_counts[1:]]
        make = partial(plan_for, problem, split, recompute=recompute)
        made = (
            make(microbatches=count, slices=slices, per_stage=depth)
            for (count, slices), depth in product(shapes, depths)
        )
        return [replace(plan, frugal=True) for plan in dict.fromkeys(made)]

    # Fewer than two per stage leave no slack for a link's bad moment, so only memory forces that.
    for candidates in (
        plans(counts, (2, 3, 5), False),
        plans(counts, (1,), False),
        plans(counts, (0,), False) + plans(counts, (2, 1, 0), True),
    ):
        if fitting := [plan for plan in candidates if not problem.memory_short(plan)]:
            costs = [_cost(problem, plan) for plan in fitting]
            good = _SCHEDULE_GAIN * min(costs)
            best = next(plan for plan, cost in zip(fitting, costs, strict=True) if cost <= good)
            loose = replace(best, frugal=False)
            if problem.weights.width < _WIDE and not problem.memory_short(loose):
                best = loose
            return _deepened(problem, best) if _may_fade(problem, best, good) else best
    (leanest,) = plans(counts[-1:], [0], True)
    needs = {name: problem.memory_bytes(leanest, name) for name in leanest.nodes}
    for name in problem.short_of(needs):
        if not is_given or 0 < problem.nodes[name].budget_bytes < needs[name]:
            raise NoRoomError(problem.explain(needs, name))
    return leanest


def _may_fade(problem: Problem, plan: Plan, step_s: float) -> bool:
    """Return whether the links are loaded enough that a fade would hold up the stages."""
    transfer_s = sum(
        problem.transfer_s(
            *plan.ends_of(flow), problem.tensor_bits(problem.step_tokens, backward=flow.backward)
        )
        for flow in plan.flows
    )
    return transfer_s * _FADE_DEPTH > step_s


def _deepened(problem: Problem, plan: Plan) -> Plan:
    """Let as many microbatches be in flight as memory allows, as work for the stages in a fade."""
    most = plan.microbatches * plan.slices * (1 + plan.staleness)
    for limit in (most, 3 * most // 4, most // 2):
        segments = (replace(s, in_flight=max(s.in_flight, limit)) for s in plan.segments[:-1])
        deeper = replace(plan, segments=(*segments, plan.segments[-1]))
        if not problem.memory_short(deeper):
            return deeper
    return plan


def _best_split(problem: Problem, microbatches: int | None) -> dict[str, int]:
    order = list(problem.nodes)
    best = _rough_cost(problem, order, microbatches)
    while True:
        others = _rearranged(problem, order)
        costs = ((_rough_cost(problem, each, microbatches), each) for each in others)
        cost, other_order = min(costs, default=(best, order))
        if cost >= (best[0], best[1] / _ORDER_GAIN):
            return balanced_split(problem, order, microbatches)
        best, order = cost, other_order


def _rearranged(problem: Problem, order: list[str]) -> Iterator[list[str]]:
    if len(order) <= _ALL_ORDERS_UP_TO:
        yield from map(list, permutations(order))
        return
    stretches = [(a, b) for a, b in combinations(range(len(order) + 1), 2) if b - a > 1]
    if len(order) > _ALL_REVERSALS_UP_TO:
        stretches = _promising(problem, order, stretches)
    for start, end in stretches:
        yield order[:start] + order[start:end][::-1] + order[end:]


def _promising(
    problem: Problem, order: Sequence[str], stretches: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Pick stretches to reverse, by their end links and by who gets the embedding or the head."""
    count = len(order)

    def bit_s(a: int, b: int) -> float:
        return (
            problem.transfer_s(order[a], order[b], 1) if min(a, b) >= 0 and max(a, b) < count else 0
        )

    def added_s(stretch: tuple[int, int]) -> float:
        start, end = stretch
        old_s = bit_s(start - 1, start) + bit_s(end - 1, end)
        return bit_s(start - 1, end - 1) + bit_s(start, end) - old_s

    nodes = [problem.nodes[name] for name in order]
    fastest = min(range(count), key=lambda place: nodes[place].head_s)
    roomiest = max(range(count), key=lambda place: nodes[place].room_bytes)
    to_an_end = (each for at in (fastest, roomiest) for each in ((0, at + 1), (at, count)))
    return [*heapq.nsmallest(_PROMISING_REVERSALS, stretches, added_s), *dict.fromkeys(to_an_end)]


def _rough_cost(
    problem: Problem, order: Sequence[str], microbatches: int | None
) -> tuple[float, float]:
    """Return the bytes of memory lacking, and a step's seconds: one trip, then the bottleneck's."""
    count = min(problem.rows, 2 * len(order))
    split, tokens = balanced_split(problem, order, microbatches), problem.tokens(count)
    microbatches = microbatches or problem.rows
    plan = plan_for(problem, split, microbatches=microbatches, per_stage=1)
    loads = [sum(problem.compute_s(s, tokens) for s in plan.segments_of(node)) for node in order]
    size_bits = sum(problem.tensor_bits(tokens, backward=each) for each in (False, True))
    hops = [(a.node, b.node) for a, b in pairwise(plan.segments)]
    transfer_s = sum(problem.transfer_s(*hop, size_bits) for hop in hops)
    trip_s = sum(loads) + transfer_s + sum(problem.path(*hop).rtt_s for hop in hops)
    if problem.full and problem.weights.tied and not problem.ring and len(order) > 1:
        swap_bits = problem.weights.tied * (problem.activation_bits + problem.gradient_bits)
        trip_s += problem.transfer_s(order[0], order[-1], swap_bits)
    short_bytes = sum(problem.memory_short(replace(plan, frugal=True)).values())
    return short_bytes, trip_s + (count - 1) * max(*loads, transfer_s)


def _microbatch_counts(rows: int, stages: int) -> list[int]:
    """Return the counts that split the batch about evenly, from one per stage to one per row."""
    doubling = (1 << power for power in range(rows.bit_length()))
    divisors = (n for n in range(1, _MAX_MICROBATCHES_PER_STAGE * stages + 1) if not rows % n)
    return sorted(n for n in {*doubling, *divisors, rows} if n >= min(stages, rows))

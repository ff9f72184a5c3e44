"""Where to cut a model, for nodes in a given order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

from hecopipe.scheduler.planner.problem import Problem
from hecopipe.schema.plan import Plan, Segment, Weights
from hecopipe.schema.spec import TrainSpec

_TIED_BITS = {"adaptive": 4, "fp32": 32, "bf16": 16, "int8": 16}


def wants_ring(spec: TrainSpec, weights: Weights, seq_len: int) -> bool:
    """Return whether to put the head on the first node, beside the embedding that it is tied to.

    That adds a link, but spares swapping their gradients in each step. The fewer bytes decide.
    """
    last_has_only_the_head = spec.split[-1:] == (0,)
    if not spec.full or not weights.tied or last_has_only_the_head:
        return False
    link_bits = spec.target_bits(backward=False) + spec.target_bits(backward=True)
    values_per_step = spec.batch_size * seq_len * weights.width
    return values_per_step * link_bits < 2 * weights.tied * _TIED_BITS[spec.codec]


def make_plan(
    split: Mapping[str, int],
    *,
    ring: bool,
    microbatches: int = 1,
    per_stage: int = 2,
    recompute: bool = False,
    shares_head: bool = False,
    staleness: int = 0,
    slices: int = 1,
) -> Plan:
    """Build a plan in which each stage has `per_stage` microbatches in flight per later stage.

    Textbook 1F1B has one, which assumes that links take no time.
    """
    edges = [0, *accumulate(split.values())]
    segments = [
        Segment(node, edges[i], edges[i + 1], embeds=i == 0) for i, node in enumerate(split)
    ]
    if (ring or shares_head) and len(segments) > 1:
        segments[-1] = replace(segments[-1], head=shares_head)
        segments.append(Segment(segments[0].node, edges[-1], edges[-1]))
    segments[-1] = replace(segments[-1], head=True)
    last = len(segments) - 1
    slices = 1 if recompute else slices  # recomputing would fill the KV cache twice
    limits = ((per_stage * (last - index) + 1) * slices for index in range(last + 1))
    limited = (replace(each, in_flight=n) for each, n in zip(segments, limits, strict=True))
    return Plan(tuple(limited), microbatches, recompute, staleness=staleness, slices=slices)


def plan_for(problem: Problem, split: Mapping[str, int], **schedule: Any) -> Plan:
    """Build a plan with the problem's placing of the head, and its staleness."""
    ring, shares_head, staleness = problem.ring, problem.shares_head, problem.staleness
    return make_plan(split, ring=ring, shares_head=shares_head, staleness=staleness, **schedule)


def balanced_split(
    problem: Problem, order: Sequence[str], microbatches: int | None = None
) -> dict[str, int]:
    """Return the blocks per node that make the slowest node as fast as memory allows.

    Unless `microbatches` is given, a microbatch may be as small as one row.
    """
    head_node = order[0] if problem.ring else order[-1]
    tokens = problem.tokens(min(problem.rows, 2 * len(order)))

    def load_with_one_more_s(node: str) -> float:
        has_head = node == head_node or (problem.shares_head and node == order[0])
        part = Segment(node, 0, split[node] + 1, node == order[0], has_head)
        return problem.mean_compute_s(part, tokens)

    def fitting(nodes: Sequence[str], per_stage: int, recompute: bool) -> Iterator[str]:
        make = partial(plan_for, problem, microbatches=microbatches or problem.rows)
        for node in nodes:
            lean = make(split | {node: split[node] + 1}, per_stage=per_stage, recompute=recompute)
            if problem.fits_on(replace(lean, frugal=True), node):
                yield node

    # Only the head's node may have no block. Each further block goes to the least loaded node.
    split = {node: int(node != head_node or len(order) == 1) for node in order}
    for _ in range(problem.weights.blocks - sum(split.values())):
        by_load = sorted(order, key=load_with_one_more_s)
        roomy, tight = fitting(by_load, 1, problem.recompute), fitting(by_load, 0, True)
        split[next(chain(roomy, tight, by_load))] += 1
    return split


def inherited_split(last: Plan, nodes: Sequence[str]) -> dict[str, int] | None:
    """Return the split that moves the fewest blocks, or None if there are more nodes than before.

    A newcomer takes a lost node's place; otherwise that node's neighbours share its blocks.
    """
    newcomers = [name for name in nodes if name not in last.nodes]
    split: dict[str, int] = {}
    orphans = 0
    for old in last.nodes:
        blocks = sum(each.end - each.start for each in last.segments_of(old))
        if old not in nodes and not newcomers:
            orphans += blocks
            continue
        if before := next(reversed(split), None):
            share = min(max((orphans + blocks - split[before]) // 2, 0), orphans)
            split[before], orphans = split[before] + share, orphans - share
        split[old if old in nodes else newcomers.pop(0)], orphans = blocks + orphans, 0
    if newcomers or not split:
        return None
    split[next(reversed(split))] += orphans
    return split

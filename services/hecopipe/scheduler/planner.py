"""Where to cut a model. Pure: costs in, a plan out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from itertools import accumulate
from statistics import median

from hecopipe.plan import LayerCosts, Plan, Segment
from hecopipe.spec import TrainSpec

# A short timing is this uncertain on a busy machine.
_SAME_SPEED_WITHIN = 1.4


def wants_ring(spec: TrainSpec, tied_values: int, activation_values_per_step: int) -> bool:
    """Trained tied embeddings stay one matrix either by swapping their gradients each step, or by
    putting the head on the first node, which adds a link. Whichever sends fewer bytes."""
    if not spec.full or not tied_values:
        return False
    swap_bits = 2 * tied_values * (32 if spec.codec == "fp32" else 16)
    link_bits = spec.target_bits(backward=False) + spec.target_bits(backward=True)
    return activation_values_per_step * link_bits < swap_bits


def without_noise(costs: Sequence[LayerCosts]) -> list[LayerCosts]:
    """Nodes near the median count as equal, so that like devices get the same cut every time."""
    usual = LayerCosts(*map(median, zip(*(astuple(each) for each in costs), strict=True)))

    def is_usual(node: LayerCosts) -> bool:
        fast, slow = sorted((node.block_s, usual.block_s))
        return slow <= _SAME_SPEED_WITHIN * fast

    return [usual if is_usual(each) else each for each in costs]


def balanced_split(costs: Sequence[LayerCosts], blocks: int, *, ring: bool) -> list[int]:
    """Blocks per node, so that the slowest node is as fast as it can be."""
    head_place = 0 if ring else len(costs) - 1

    def load_s(place: int, count: int) -> float:
        node = costs[place]
        return (
            count * node.block_s
            + node.embedding_s * (place == 0)
            + node.head_s * (place == head_place)
        )

    # Only the head is work enough for a node. Each further block goes where it hurts least.
    split = [int(place != head_place or len(costs) == 1) for place in range(len(costs))]
    for _ in range(blocks - sum(split)):
        split[min(range(len(costs)), key=lambda place: load_s(place, split[place] + 1))] += 1
    return split


def make_plan(split: Mapping[str, int], *, ring: bool) -> Plan:
    edges = [0, *accumulate(split.values())]
    segments = [
        Segment(node, edges[i], edges[i + 1], embeds=i == 0) for i, node in enumerate(split)
    ]
    if ring and len(segments) > 1:
        segments.append(Segment(segments[0].node, edges[-1], edges[-1]))
    segments[-1] = replace(segments[-1], head=True)
    # Textbook 1F1B keeps one microbatch per later stage in flight; a second covers each link.
    last = len(segments) - 1
    return Plan(tuple(replace(s, in_flight=2 * (last - i) + 1) for i, s in enumerate(segments)))

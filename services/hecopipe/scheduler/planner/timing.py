"""Simulating a step, by running the stages' real schedule against modelled costs."""

from __future__ import annotations

import heapq
from itertools import count

from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.scheduler.planner.problem import Problem
from hecopipe.schema.plan import Plan

FORWARD_SHARE = 0.4
# Coding a tensor, waking the threads at both ends of its link, and warming the caches again,
# whatever its size.
_MESSAGE_S = 0.008


def step_seconds(problem: Problem, plan: Plan) -> float:
    """Return a step's seconds, assuming that all links share one channel, as on Wi-Fi."""
    microbatches, nodes = plan.microbatches, plan.nodes
    tokens = problem.step_tokens / microbatches
    orders = {node: PipelineSchedule(plan, node, microbatches, trains=True) for node in nodes}
    arrived: dict[str, set[Pass]] = {node: set() for node in nodes}
    slots = {node.machine: node.slots for node in problem.nodes.values()}
    idle = {key: [n for n in nodes[::-1] if problem.nodes[n].machine == key] for key in slots}
    # (time, tie-breaker, node, pass, whether it ends here or else its input arrives)
    events: list[tuple[float, int, str, Pass, bool]] = []
    now = channel_free_at = 0.0
    number = count()

    def start_passes(machine: str) -> None:
        for node in list(idle[machine]):
            if slots[machine] and (which := orders[node].take(arrived[node])):
                slots[machine] -= 1
                idle[machine].remove(node)
                share = 1 - FORWARD_SHARE if which.backward else FORWARD_SHARE
                segment = plan.segments[which.segment]
                took_s = share * problem.compute_s(segment, tokens, plan.recompute)
                heapq.heappush(events, (now + took_s + _MESSAGE_S, next(number), node, which, True))

    start_passes(problem.nodes[nodes[0]].machine)
    while events:
        now, _, node, which, ends = heapq.heappop(events)
        machine = problem.nodes[node].machine
        if ends:
            slots[machine] += 1
            idle[machine].append(node)
            segment = which.segment + (-1 if which.backward else 1)
            if 0 <= segment < len(plan.segments):
                peer = plan.segments[segment].node
                size_bits = problem.tensor_bits(tokens, backward=which.backward)
                sent_at = max(now, channel_free_at)
                channel_free_at = sent_at + problem.transfer_s(node, peer, size_bits)
                at = channel_free_at + problem.path(node, peer).rtt_s / 2
                next_pass = which._replace(segment=segment)
                heapq.heappush(events, (at, next(number), peer, next_pass, False))
        else:
            arrived[node].add(which)
        start_passes(machine)
    return now

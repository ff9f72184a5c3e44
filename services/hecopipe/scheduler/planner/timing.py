"""Simulating a step, by running the stages' real schedule against modelled costs."""

from __future__ import annotations

import heapq
from dataclasses import replace
from itertools import count

from hecopipe.pipeline.schedule import Pass, PipelineSchedule
from hecopipe.scheduler.planner.problem import Problem
from hecopipe.schema.plan import Plan, Segment

FORWARD_SHARE = 0.45
# Waking the threads at both ends of a link, and warming the caches again, whatever a tensor's size.
_MESSAGE_S = 0.003
# Overlapped steps are timed from the end of the first of these to the end of the last.
_OVERLAPPED_STEPS = range(1, 6)


def step_seconds(problem: Problem, plan: Plan) -> float:
    """Return a step's seconds, assuming that all links share one channel, as on Wi-Fi."""
    if not plan.staleness:
        return _Simulation(problem, plan, 1).run()[0]
    first, last = _OVERLAPPED_STEPS[0], _OVERLAPPED_STEPS[-1]
    simulation = _Simulation(problem, plan, last + 1 + plan.staleness)
    ends = simulation.run()
    # Queues may shrink over a few steps, but no node can go on being more than fully busy.
    busiest_s = max(simulation.busy_s.values()) / len(ends)
    return max((ends[last] - ends[first]) / (last - first), busiest_s)


class _Simulation:
    def __init__(self, problem: Problem, plan: Plan, steps: int) -> None:
        self._problem, self._plan, self._steps, nodes = problem, plan, steps, plan.nodes
        self._tokens = problem.step_tokens / plan.microbatches / plan.slices
        self._schedules = {node: PipelineSchedule(plan, node) for node in nodes}
        self._arrived: set[Pass] = set()
        self._slots = {node.machine: node.slots for node in problem.nodes.values()}
        self._idle = {
            key: [n for n in nodes[::-1] if problem.nodes[n].machine == key] for key in self._slots
        }
        # Nodes that share a machine's cores have none to spare for their codec threads.
        self._crowded = {n for names in self._idle.values() if len(names) > 1 for n in names}
        # (time, tie-breaker, node, pass, whether it ends here or else its input arrives)
        self._events: list[tuple[float, int, str, Pass, bool]] = []
        self._now = self._channel_free_at = 0.0
        self.busy_s = dict.fromkeys(nodes, 0.0)
        self._numbers, self._first = count(), nodes[0]

    def run(self) -> list[float]:
        """Return when each step ends on the first node."""
        ends: list[float] = []
        for index in range(1 + self._plan.staleness):
            self._begin(index)
        self._start_passes(self._first)
        while self._events:
            self._now, _, node, which, has_ended = heapq.heappop(self._events)
            if not has_ended:
                self._arrived.add(which)
            else:
                self._end(node, which)
                is_last = which.backward and not which.segment
                if is_last and self._schedules[node].is_finished(which.round):
                    ends.append(self._now)
                    self._begin(which.round + 1 + self._plan.staleness)
            self._start_passes(node)
        return ends

    def _begin(self, index: int) -> None:
        for schedule in self._schedules.values() if index < self._steps else ():
            schedule.add(index, self._plan.microbatches, trains=True)

    def _start_passes(self, near: str) -> None:
        problem, plan, machine = self._problem, self._plan, self._problem.nodes[near].machine
        for node in list(self._idle[machine]):
            if self._slots[machine] and (which := self._schedules[node].take(self._arrived)):
                self._slots[machine] -= 1
                self._idle[machine].remove(node)
                blocks = replace(plan.segments[which.segment], head=False)
                took_s = problem.compute_s(blocks, self._tokens, plan.recompute)
                took_s *= 1 - FORWARD_SHARE if which.backward else FORWARD_SHARE
                if self._computes_loss(which):  # which includes the head's backward pass
                    took_s += problem.compute_s(Segment(node, 0, 0, head=True), self._tokens)
                took_s += 2 * problem.coding_s(node, self._tokens) * (node in self._crowded)
                self.busy_s[node] += took_s + _MESSAGE_S
                self._at(self._now + took_s + _MESSAGE_S, node, which, has_ended=True)

    def _end(self, node: str, which: Pass) -> None:
        problem, machine = self._problem, self._problem.nodes[node].machine
        self._slots[machine] += 1
        self._idle[machine].append(node)
        if which.onward.segment < 0 or self._computes_loss(which):
            return
        peer = self._plan.segments[which.onward.segment].node
        size_bits = problem.tensor_bits(self._tokens, backward=which.backward)
        sent_at = max(self._now, self._channel_free_at)
        self._channel_free_at = sent_at + problem.transfer_s(node, peer, size_bits)
        coding_s = sum(problem.coding_s(n, self._tokens) for n in {node, peer} - self._crowded)
        at = self._channel_free_at + problem.path(node, peer).rtt_s / 2 + coding_s
        self._at(at, peer, which.onward, has_ended=False)

    def _computes_loss(self, which: Pass) -> bool:
        return not which.backward and which.segment == self._plan.last_segment(which.microbatch)

    def _at(self, time: float, node: str, which: Pass, *, has_ended: bool) -> None:
        heapq.heappush(self._events, (time, next(self._numbers), node, which, has_ended))

"""The 1F1B pipeline schedule, decided as inputs arrive.

A fixed list of operations assumes free links, and deadlocks when a node holds two segments. Here
a node runs whatever is ready: backward passes first, since they free memory and feed the stages
that wait upstream, then forward passes while the segment's `in_flight` limit allows. Each segment
takes its microbatches in a fixed order, so gradients add up the same way whatever the network does.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Container, Iterator
from itertools import islice
from typing import NamedTuple

from hecopipe.schema.plan import Flow, Plan


class Pass(NamedTuple):
    segment: int
    microbatch: int  # each slice of a sliced microbatch counts as one
    backward: bool
    round: int = 0  # the step request's index

    @property
    def inflow(self) -> Flow:
        return Flow(self.segment - (not self.backward), self.backward)

    @property
    def onward(self) -> Pass:
        """The pass that takes this one's result."""
        return self._replace(segment=self.segment + (-1 if self.backward else 1))


class PipelineSchedule:
    """Orders one node's forward and backward passes, over the step requests that it has begun."""

    def __init__(self, plan: Plan, node: str) -> None:
        self._plan = plan
        own = [index for index, each in enumerate(plan.segments) if each.node == node]
        # By direction and segment, in order of priority.
        self._queues = {(back, i): deque[Pass]() for back in (True, False) for i in reversed(own)}
        self._held: dict[int, set[Pass]] = {index: set() for index in own}
        self._training: set[int] = set()
        self._left = Counter[int]()

    def add(self, index: int, microbatches: int, *, trains: bool) -> None:
        """Queue a step request's passes behind those of the earlier ones."""
        slices, last_segment = self._plan.slices, self._plan.last_segment
        forwards = range(microbatches * slices)
        # A slice's gradient comes partly from the later slices, which attend to it.
        backwards = [n + slices - 1 - 2 * (n % slices) for n in forwards] if trains else []
        for (backward, segment), queue in self._queues.items():
            numbers = [
                n for n in (backwards if backward else forwards) if segment <= last_segment(n)
            ]
            queue.extend(Pass(segment, n, backward, index) for n in numbers)
            self._left[index] += len(numbers)
        if trains:
            self._training.add(index)

    def is_finished(self, index: int) -> bool:
        return not self._left[index]

    def remove(self, index: int) -> None:
        del self._left[index]
        self._training.discard(index)

    def needs_input(self, which: Pass) -> bool:
        first = self._plan.last_segment(which.microbatch) if which.backward else 0
        return which.segment != first

    def inputs_ahead(self, count: int) -> Iterator[Iterator[Pass]]:
        """Yield, for each flow that comes in, the next `count` passes that it feeds."""
        return (islice(filter(self.needs_input, queue), count) for queue in self._queues.values())

    def take(self, arrived: Container[Pass]) -> Pass | None:
        """Return the pass to run now, given those whose input has arrived, and count it as run."""
        for queue in filter(None, self._queues.values()):
            which, held = queue[0], self._held[queue[0].segment]
            has_room = len(held) < self._plan.segments[which.segment].in_flight
            if (which in held if which.backward else has_room) and (
                which in arrived or not self.needs_input(which)
            ):
                if which.backward:
                    held.remove(which)
                elif which.round in self._training:
                    held.add(which._replace(backward=True))
                self._left[which.round] -= 1
                return queue.popleft()
        return None

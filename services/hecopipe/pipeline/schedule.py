"""The 1F1B pipeline schedule, decided as inputs arrive.

A fixed list of operations assumes free links, and deadlocks when a node holds two segments. Here
a node runs whatever is ready: backward passes first, since they free memory and feed the stages
that wait upstream, then forward passes while the segment's `in_flight` limit allows. Each segment
takes its microbatches in order, so gradients add up the same way whatever the network does.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from hecopipe.schema.plan import Plan


class Pass(NamedTuple):
    segment: int
    microbatch: int
    backward: bool


class PipelineSchedule:
    """Orders one node's forward and backward passes for one step request."""

    def __init__(self, plan: Plan, node: str, microbatches: int, *, trains: bool) -> None:
        self._segments = {i: each for i, each in enumerate(plan.segments) if each.node == node}
        self._microbatches, self._trains = microbatches, trains
        self._forwards = dict.fromkeys(self._segments, 0)
        self._backwards = dict.fromkeys(self._segments, 0)

    @property
    def finished(self) -> bool:
        counts = self._backwards if self._trains else self._forwards
        return all(count == self._microbatches for count in counts.values())

    def take(self, arrived: Container[Pass]) -> Pass | None:
        """Return the pass to run now, given those whose input has arrived, and count it as run."""
        for each in self._allowed():
            segment = self._segments[each.segment]
            needs_no_input = segment.head if each.backward else segment.embeds
            if needs_no_input or each in arrived:
                (self._backwards if each.backward else self._forwards)[each.segment] += 1
                return each
        return None

    def _allowed(self) -> Iterator[Pass]:
        latest_first = list(reversed(self._segments))
        for index in latest_first:
            if self._trains and self._backwards[index] < self._forwards[index]:
                yield Pass(index, self._backwards[index], backward=True)
        for index in latest_first:
            done = self._forwards[index]
            held = done - self._backwards[index] if self._trains else 0
            if done < self._microbatches and held < self._segments[index].in_flight:
                yield Pass(index, done, backward=False)

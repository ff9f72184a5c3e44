"""Spending on precision what the links can spare.

All flows draw on one budget, of waiting time. `pressure` is the time that one microbatch's tensors
spend on all links, over the time that the slowest stage computes on it. Where links share a
channel it bounds the channel's load, and where they do not their delays still add up along the
pipeline. Below about one, the stages set the pace.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from hecopipe.pipeline.messages import FlowQueue
from hecopipe.plan import Flow
from hecopipe.spec import MOST_BITS

# Between the outer two nothing changes.
_LOW, _TARGET, _HIGH = 0.3, 0.5, 0.75
_MOST_GROWTH = 1.4
_CALM_S = 1.5
# A flow that takes less of the budget than this keeps its bits, however slow the others are.
_NEGLIGIBLE = 0.02
# One flow's pressure counts up to this, so that an outage is forgotten in a few pulses.
_MOST_PRESSURE = 4.0
_NEWS_WEIGHT = 0.5

AT_FLOOR = "the links set the pace: bits are at the quality floor"
MATCHING = "bits are matched to the links' rate"
SPARE = "the links have room to spare: near-lossless"


@dataclass(frozen=True)
class Decision:
    bits: dict[Flow, float]
    reason: str


class Policy:
    def __init__(self, values_per_message: int, fixed: Container[Flow] = ()) -> None:
        self._bytes_per_bit, self._fixed = values_per_message / 8, fixed
        self._wait_per_bit_s: dict[Flow, float] = {}
        self._headroom_bits = 0.0  # above each floor: the same for all, which does least damage
        self._pressed_at = -math.inf

    def decide(
        self,
        now: float,
        queues: Iterable[FlowQueue],
        floors: Mapping[Flow, float],
        compute_s: float,
    ) -> Decision:
        """Call each pulse with the newest queues, and the slowest stage's time per microbatch."""
        heard = [queue for queue in queues if queue.flow in floors]
        for queue in heard:
            self._hear(queue, _MOST_PRESSURE * compute_s / floors[queue.flow])
        bits = self._bits(floors, compute_s)
        if heard:
            waits = (per_bit_s * bits[flow] for flow, per_bit_s in self._wait_per_bit_s.items())
            scale = self._scale(now, sum(waits) / compute_s)
            headroom = self._headroom_bits + (scale - 1) * sum(bits.values()) / len(bits)
            self._headroom_bits = min(max(headroom, 0.0), MOST_BITS - min(floors.values()))
            bits = self._bits(floors, compute_s)
        if not self._headroom_bits and self._is_pressed(now):
            return Decision(bits, AT_FLOOR)
        is_spare = all(each >= MOST_BITS for flow, each in bits.items() if flow not in self._fixed)
        return Decision(bits, SPARE if is_spare else MATCHING)

    def _hear(self, queue: FlowQueue, most_s: float) -> None:
        """The inverse of the flow's delivery rate, with queueing, sharing and repair in it."""
        news = min(queue.wait_s * self._bytes_per_bit / max(1, queue.message_bytes), most_s)
        known = self._wait_per_bit_s.get(queue.flow, news)
        self._wait_per_bit_s[queue.flow] = known + _NEWS_WEIGHT * (news - known)

    def _scale(self, now: float, pressure: float) -> float:
        if pressure > _HIGH:
            self._pressed_at = now
        elif pressure > _LOW or self._is_pressed(now):
            return 1.0
        # Waiting grows faster than the load does, so a full correction would overshoot.
        return min(math.sqrt(_TARGET / max(pressure, 1e-9)), _MOST_GROWTH)

    def _is_pressed(self, now: float) -> bool:
        return now - self._pressed_at < _CALM_S

    def _bits(self, floors: Mapping[Flow, float], compute_s: float) -> dict[Flow, float]:
        def of(flow: Flow) -> float:
            per_bit_s = self._wait_per_bit_s.get(flow, math.inf)
            is_negligible = per_bit_s * MOST_BITS <= _NEGLIGIBLE * compute_s
            return (
                MOST_BITS if is_negligible else min(floors[flow] + self._headroom_bits, MOST_BITS)
            )

        return {flow: floors[flow] if flow in self._fixed else of(flow) for flow in floors}

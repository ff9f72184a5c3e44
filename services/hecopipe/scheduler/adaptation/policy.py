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
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import MAX_BITS, UNCODED_BITS

# Timers, jitter and waking up take this long, and fewer bits would not shorten them.
UNAVOIDABLE_S = 0.006
# While the pressure is between _LOW and _HIGH, nothing changes.
_LOW, _TARGET, _HIGH = 0.3, 0.5, 0.75
# Above this pressure the channel is full, and proactive repair adds more delay than it saves.
_FULL = 2.0
_MAX_GROWTH = 1.4
# Going uncoded doubles the bytes at once, so it needs a wide margin and is not soon tried again.
_IDLE, _UNCODED_CALM_S = 0.15, 10.0
_CALM_S = 1.5
# A flow that takes less of the budget than this keeps its bits, however slow the others are.
_NEGLIGIBLE = 0.02
# One flow's pressure counts up to this, so that an outage is forgotten in a few queue reports.
_MAX_PRESSURE = 4.0
_EMA_WEIGHT = 0.5

AT_FLOOR = "the links set the pace: bits are at the quality floor"
MATCHING = "bits are matched to the links' rate"
SPARE = "the links have room to spare: near-lossless"


@dataclass(frozen=True)
class Decision:
    bits: dict[Flow, float]
    reason: str
    channel_is_full: bool = False


def is_spare(link_s: float, compute_s: float) -> bool:
    """Return whether tensors that take `link_s` on all links leave the stages to set the pace."""
    return link_s < _LOW * compute_s


class PrecisionPolicy:
    """Raises each flow's bits above its floor, as far as the links have time to spare."""

    def __init__(self, values_per_message: int, fixed: Container[Flow] = ()) -> None:
        self._max_bytes, self._fixed = values_per_message * MAX_BITS / 8, fixed
        self._wait_per_bit_s: dict[Flow, float] = {}
        self._max_wait_s: dict[Flow, float] = {}  # what `_max_bytes` would take, at worst
        self._headroom_bits = 0.0  # above each floor: the same for all, which does least damage
        self._pressure, self._is_uncoded = 0.0, False
        self._pressed_at = self._coded_since = -math.inf

    def start_near_lossless(self) -> None:
        self._headroom_bits = MAX_BITS

    def decide(
        self,
        now: float,
        queues: Iterable[FlowQueue],
        floors: Mapping[Flow, float],
        compute_s: float,
    ) -> Decision:
        """Choose each flow's bits. `compute_s` is the slowest stage's seconds per microbatch."""
        heard = [queue for queue in queues if queue.flow in floors]
        for queue in heard:
            self._observe(queue, floors[queue.flow], compute_s)
        if heard:
            self._adjust(now, floors, compute_s)
        elif self._pressure > _FULL:  # late nodes stop reporting until that changes
            self._pressed_at = now
        bits = self._bits(floors, compute_s)
        if not self._headroom_bits and self._is_pressed(now):
            return Decision(bits, AT_FLOOR, self._pressure > _FULL)
        if not self._is_spare(bits):
            return Decision(bits, MATCHING)
        if self._is_uncoded:
            bits |= {flow: UNCODED_BITS for flow in bits if flow not in self._fixed}
        return Decision(bits, SPARE)

    def _observe(self, queue: FlowQueue, floor_bits: float, compute_s: float) -> None:
        """Update a flow's mean wait per bit, which includes queueing, sharing and repair."""
        per_bit_s = max(0.0, queue.wait_s - UNAVOIDABLE_S) / max(queue.bits, floor_bits)
        longest_s = queue.wait_s * self._max_bytes / max(1, queue.message_bytes)
        for known, new in (
            (self._wait_per_bit_s, min(per_bit_s, _MAX_PRESSURE * compute_s / floor_bits)),
            (self._max_wait_s, min(longest_s, _MAX_PRESSURE * compute_s + UNAVOIDABLE_S)),
        ):
            old = known.get(queue.flow, new)
            known[queue.flow] = old + _EMA_WEIGHT * (new - old)

    def _adjust(self, now: float, floors: Mapping[Flow, float], compute_s: float) -> None:
        bits = self._bits(floors, compute_s)
        pressure = sum(s * bits[flow] for flow, s in self._wait_per_bit_s.items()) / compute_s
        self._pressure = pressure
        if self._is_uncoded and pressure * UNCODED_BITS / MAX_BITS > _HIGH:
            self._is_uncoded, self._coded_since = False, now
        elif pressure < _IDLE and now - self._coded_since > _UNCODED_CALM_S:
            self._is_uncoded = self._is_spare(bits)
        change = (self._scale(now, pressure) - 1) * sum(bits.values()) / len(bits)
        max_headroom = MAX_BITS - min(floors.values())
        self._headroom_bits = min(max(self._headroom_bits + change, 0.0), max_headroom)

    def _is_spare(self, bits: Mapping[Flow, float]) -> bool:
        return all(each >= MAX_BITS for flow, each in bits.items() if flow not in self._fixed)

    def _scale(self, now: float, pressure: float) -> float:
        if pressure > _HIGH:
            self._pressed_at = now
        elif pressure > _LOW or self._is_pressed(now):
            return 1.0
        # Waiting grows faster than the load does, so a full correction would overshoot.
        return min(math.sqrt(_TARGET / max(pressure, 1e-9)), _MAX_GROWTH)

    def _is_pressed(self, now: float) -> bool:
        return now - self._pressed_at < _CALM_S

    def _bits(self, floors: Mapping[Flow, float], compute_s: float) -> dict[Flow, float]:
        def of(flow: Flow) -> float:
            if self._max_wait_s.get(flow, math.inf) <= _NEGLIGIBLE * compute_s + UNAVOIDABLE_S:
                return MAX_BITS
            return min(floors[flow] + self._headroom_bits, MAX_BITS)

        return {flow: floors[flow] if flow in self._fixed else of(flow) for flow in floors}

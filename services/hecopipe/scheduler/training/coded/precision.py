"""The precision of gradients up and of weights down, by the pipeline's guard and policy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable

from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS
from hecopipe.pipeline.messages import CodecStats, FlowQueue
from hecopipe.scheduler.adaptation.guard import Damage, QualityGuard
from hecopipe.scheduler.adaptation.policy import Decision, PrecisionPolicy
from hecopipe.scheduler.training.coded.dispatcher import Trip
from hecopipe.schema.spec import MAX_BITS, TrainSpec

# A pipeline hides its links behind compute. Here every second on them adds to the step, so the
# policy is told of only this share of the compute time.
_SPARED_SHARE = 0.1


class WorkerPrecision:
    def __init__(self, spec: TrainSpec, values: int, damage: Damage) -> None:
        self._adapts = spec.adapts
        self._guard = QualityGuard(spec, (WEIGHTS, GRADIENTS), damage)
        self._policy = PrecisionPolicy(values, self._guard.fixed)
        self._trips: list[Trip] = []
        self.decision = Decision(dict(self._guard.floors), "")

    @property
    def gradient_bits(self) -> float:
        return self.decision.bits[GRADIENTS]

    @property
    def weight_bits(self) -> float:
        return min(self.decision.bits[WEIGHTS], MAX_BITS)

    def on_trip(self, trip: Trip) -> None:
        self._trips.append(trip)

    def on_step(self, coded: Iterable[CodecStats]) -> None:
        trips, self._trips = self._trips, []
        if not (self._adapts and trips):
            return
        for each in coded:
            self._guard.observe(each)
        # The middle worker's: fewer bits for all would not bring a straggler back.
        link_s, down, up, held_s = map(statistics.median, zip(*trips, strict=True))
        queues = [
            FlowQueue(*flow, link_s * size / (down + up), round(size), self.decision.bits[flow])
            for flow, size in ((WEIGHTS, down), (GRADIENTS, up))
            if size
        ]
        spare_s = max(_SPARED_SHARE * held_s, 1e-6)
        self.decision = self._policy.decide(time.monotonic(), queues, self._guard.floors, spare_s)

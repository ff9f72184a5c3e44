"""Choosing the bits per value of workers' gradients and weights, with the guard and the policy."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable

from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS
from hecopipe.pipeline.messages import CodecStats, FlowQueue
from hecopipe.scheduler.adaptation.guard import Damage, QualityGuard
from hecopipe.scheduler.adaptation.policy import Decision, PrecisionPolicy
from hecopipe.scheduler.training.coded.dispatcher import RoundTrip
from hecopipe.schema.spec import MAX_BITS, TrainSpec

# A pipeline hides its links behind compute. Here every second on them adds to the step, so the
# policy is told of only this share of the compute time.
_SPARED_SHARE = 0.1


class WorkerPrecision:
    def __init__(self, spec: TrainSpec, values: int, damage: Damage) -> None:
        spec = spec.model_copy(update={"activation_bits": None})  # which would fix the weights'
        self._adapts = spec.adapts
        self._guard = QualityGuard(spec, (WEIGHTS, GRADIENTS), damage)
        self._policy = PrecisionPolicy(values, self._guard.fixed)
        self.trips: list[RoundTrip] = []  # since the last step
        self.decision = Decision(dict(self._guard.floors), "")

    @property
    def weight_bits(self) -> float:
        return min(self.decision.bits[WEIGHTS], MAX_BITS)

    def on_step(self, coded: Iterable[CodecStats]) -> None:
        trips, self.trips = self.trips, []
        if not (self._adapts and trips):
            return
        for each in coded:
            self._guard.observe(each)
        # The median worker decides, since fewer bits for all would not bring a straggler back.
        link_s, down, up, held_s = map(statistics.median, zip(*trips, strict=True))
        queues = [
            FlowQueue(*flow, link_s * size / (down + up), round(size), self.decision.bits[flow])
            for flow, size in ((WEIGHTS, down), (GRADIENTS, up))
            if size
        ]
        spare_s = max(_SPARED_SHARE * held_s, 1e-6)
        self.decision = self._policy.decide(time.monotonic(), queues, self._guard.floors, spare_s)

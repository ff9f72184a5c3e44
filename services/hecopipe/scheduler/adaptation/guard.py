"""The fewest bits per value that the model can bear on each flow, from the measured noise."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from hecopipe.pipeline.messages import CodecStats
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import MAX_BITS, TrainSpec

Damage = Callable[[CodecStats], float]

# What a unit of each kind of measured noise costs in held-out loss, fitted to the fixed-rate runs
# in docs/benchmarks/parts.md. Training takes back most of the loss that rounded activations add.
_ACTIVATION_NATS, _GRADIENT_NATS = 0.12, 0.008
_WORKER_WEIGHT_NATS = 0.05
# How far the loss is taken to fall, beyond what a coded job has shown so far.
_EXPECTED_FALL_NATS = 0.5
_LOSS_EMA_WEIGHT = 0.3
# The measured noise understates the harm to a model that has much to learn, since its gradients
# show only what it uses already. So with --full this many nats times 4^-bits are added.
_UNSEEN_NATS = 0.14
_MIN_ACTIVATION_BITS, _MIN_GRADIENT_BITS = 1.5, 1.0
# A floor rises quickly and sinks slowly.
_RISE, _SINK = 0.4, 0.15
# In a fade a step may cost this many tolerances more, if earlier steps have left them unused.
_MAX_EXTRA_SHARE = 3.0
# Later steps make up for most of the noise in the first ones, which are also the dearest to code.
# So a run may borrow this many steps' tolerance, and at most this share of that of its steps left.
_MAX_LOAN_STEPS, _MAX_LOAN_SHARE = 3.0, 0.15
_MAX_REPAID_SHARE = 0.5  # of a step's tolerance
_STALENESS_SHARE = 0.25  # of the tolerance, which overlapped steps may cost


def pipeline_damage(spec: TrainSpec) -> Damage:
    """Return an estimate of how much a flow's quantization noise raises held-out loss, in nats."""
    unseen_nats = _UNSEEN_NATS if spec.full else 0.0

    def damage(coded: CodecStats) -> float:
        if coded.backward or not coded.noise:
            return _GRADIENT_NATS * coded.noise
        return _ACTIVATION_NATS * coded.noise + unseen_nats * coded.coarseness / coded.values

    return damage


def _within_bounds(flow: Flow, bits: float, most: float = MAX_BITS) -> float:
    return min(max(bits, _MIN_GRADIENT_BITS if flow.backward else _MIN_ACTIVATION_BITS), most)


class WorkerDamage:
    """Estimates the damage of a coded job, whose noise is relative to the tensor's power.

    Adam divides by the gradient's root mean square, so noise shortens every step by about its
    share, as if the run were that much shorter. What that costs depends on how fast the loss is
    falling: little while a good model is tuned, and several times as much while a new one learns.
    """

    def __init__(self, spec: TrainSpec) -> None:
        self._between_stages = pipeline_damage(spec)
        self._loss: float | None = None
        self._gradient_nats = _EXPECTED_FALL_NATS

    def on_step(self, step: int, loss: float, first_loss: float) -> None:
        known = loss if self._loss is None else self._loss
        self._loss = known + _LOSS_EMA_WEIGHT * (loss - known)
        fall = max(0.0, first_loss - self._loss) + _EXPECTED_FALL_NATS
        self._gradient_nats = fall / (1 + math.log(step))  # for each e-fold of the run's length

    def __call__(self, coded: CodecStats) -> float:
        if coded.cut:  # inside a worker that is a pipeline
            return self._between_stages(coded)
        return (self._gradient_nats if coded.backward else _WORKER_WEIGHT_NATS) * coded.noise


class QualityGuard:
    """Sets each flow's floor in bits. Equal shares of the tolerance take the fewest bits in all."""

    def __init__(
        self, spec: TrainSpec, flows: Iterable[Flow], damage: Damage, staleness: int = 0
    ) -> None:
        self._damage, self._unused_steps = damage, 0.0
        self._tolerance = spec.tolerated_nats * (1 - _STALENESS_SHARE * staleness)
        self.floors = {flow: spec.target_bits(backward=flow.backward) for flow in flows}
        self._share = self._tolerance / max(1, len(self.floors))
        self.fixed = {flow for flow in self.floors if spec.fixed_bits(backward=flow.backward)}
        self._measured = Counter[Flow]()

    def floors_now(self, horizon_steps: float, steps_left: int) -> dict[Flow, float]:
        """Return floors that spend the unused tolerance, or repay a debt, within the horizon."""
        loan_steps = min(_MAX_LOAN_STEPS, _MAX_LOAN_SHARE * max(0, steps_left - horizon_steps))
        self._unused_steps = min(self._unused_steps, _MAX_EXTRA_SHARE * horizon_steps - loan_steps)
        extra_share = max((self._unused_steps + loan_steps) / horizon_steps, -_MAX_REPAID_SHARE)
        spare_bits = math.log(1 + extra_share, 4)
        return {
            flow: bits if flow in self.fixed else _within_bounds(flow, bits - spare_bits)
            for flow, bits in self.floors.items()
        }

    def charge(self, steps: int, nats: float) -> None:
        """Count steps whose damage sums to `nats` against the tolerance."""
        if math.isfinite(nats):
            self._unused_steps += steps - nats / self._tolerance

    def observe_step(self, flows: Sequence[CodecStats]) -> None:
        for coded in flows:
            self.observe(coded)
        self.charge(1, sum(map(self._damage, flows)))

    def observe(self, coded: CodecStats) -> None:
        flow, nats = coded.flow, self._damage(coded)
        if flow in self.fixed or not 0 < nats < math.inf:
            return
        # One more bit halves the step, and quarters the noise.
        needed = coded.precision_bits + math.log2(nats / self._share) / 2
        change = _within_bounds(flow, needed, MAX_BITS + 1) - self.floors[flow]
        self._measured[flow] += 1
        # The first steps are soon forgotten, since the codec had yet to learn the flow.
        weight = _RISE if change > 0 else max(_SINK, 2 / (1 + self._measured[flow]))
        self.floors[flow] = min(self.floors[flow] + weight * change, MAX_BITS)

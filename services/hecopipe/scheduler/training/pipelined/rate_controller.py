"""Choosing a pipeline's bits per value from the nodes' reports, and sending them to the nodes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NoReturn

from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowQueue, FlowRate, QueueReport, RateAdvice
from hecopipe.scheduler.adaptation.effort import CodingEffort
from hecopipe.scheduler.adaptation.guard import QualityGuard, pipeline_damage
from hecopipe.scheduler.adaptation.policy import PrecisionPolicy, is_spare
from hecopipe.scheduler.state.totals import Totals
from hecopipe.scheduler.training.pipelined.step_feeder import Outcome
from hecopipe.schema.plan import Flow, Plan
from hecopipe.schema.spec import MAX_BITS, TrainSpec

_COMPUTE_EMA_WEIGHT = 0.3
# Tolerance that a fast link left unused is spent over about the length of a fade.
_FADE_S, _MIN_FADE_STEPS = 10.0, 2.0
_NOTABLE_BITS = 0.04


class RateController:
    def __init__(
        self, plan: Plan, spec: TrainSpec, values_per_step: int, totals: Totals, steps: int
    ) -> None:
        """Take over what the job's `totals` have used of the tolerance, in a run of `steps`."""
        self._plan, self._totals, self._steps = plan, totals, steps
        self._guard = QualityGuard(spec, plan.flows, pipeline_damage(spec), plan.staleness)
        self._guard.charge(totals.steps_run, sum(each.damage for each in totals.flows.values()))
        self._effort = CodingEffort()
        self._policy = PrecisionPolicy(
            values_per_step // plan.microbatches // plan.slices, self._guard.fixed
        )
        self._queues: dict[Flow, FlowQueue] = {}
        self._compute_s = self._expected_s = 0.0
        self.reason = ""

    def on_queue_report(self, report: QueueReport) -> None:
        self._queues.update((queue.flow, queue) for queue in report.queues)

    def on_step(self, outcome: Outcome) -> None:
        reports = outcome.reports.values()
        self._guard.observe_step([each for report in reports for each in report.coded])
        busy_s = [report.compute_s for report in reports]
        compute_s = max(busy_s) / len(outcome.request.microbatches) / self._plan.slices
        weight = _COMPUTE_EMA_WEIGHT if self._compute_s else 1
        self._compute_s += weight * (compute_s - self._compute_s)
        self._effort.on_step(sum(report.coding_s for report in reports), sum(busy_s))

    def expect(self, link_s: float, compute_s: float) -> None:
        """Start near-lossless if the planner's seconds for a microbatch at MAX_BITS allow that."""
        if is_spare(link_s, compute_s):
            self._expected_s = compute_s
            self._policy.start_near_lossless()

    async def run(self, exchange: Exchange) -> NoReturn:
        """Send advice whenever it changes, once the compute time is expected or measured."""
        numbers, sent = count(1), dict[str, tuple[RateAdvice, asyncio.Future[None]]]()
        while True:
            queues, self._queues = self._queues, {}
            is_known = (self._compute_s or self._expected_s) and self._plan.flows
            for node, advice in self._advise(next(numbers), queues.values()) if is_known else ():
                last, delivered = sent.get(node, (None, None))
                if not (last and delivered) or (delivered.done() and _differ(last, advice)):
                    sent[node] = advice, exchange.send(node, advice)
            await asyncio.sleep(QUEUE_REPORT_S)

    def _advise(self, number: int, queues: Iterable[FlowQueue]) -> Iterator[tuple[str, RateAdvice]]:
        plan, compute_s = self._plan, self._compute_s or self._expected_s
        fade_steps = max(_FADE_S / (compute_s * plan.microbatches * plan.slices), _MIN_FADE_STEPS)
        floors = self._guard.floors_now(fade_steps, self._steps - self._totals.steps)
        decision = self._policy.decide(time.monotonic(), queues, floors, compute_s)
        self.reason, is_full = decision.reason, decision.channel_is_full
        is_light = self._effort.decide(channel_is_full=is_full)
        for node in plan.nodes:
            own = (flow for flow in floors if plan.ends_of(flow)[0] == node)
            rates = tuple(FlowRate(*flow, decision.bits[flow], floors[flow]) for flow in own)
            yield node, RateAdvice(number, max(compute_s, QUEUE_REPORT_S), rates, is_full, is_light)


def _differ(old: RateAdvice, new: RateAdvice) -> bool:
    """Return whether advice is worth sending, since in a fade it takes the tensors' air time."""
    if (old.channel_is_full, old.codes_lightly) != (new.channel_is_full, new.codes_lightly):
        return True
    return not 0.5 < new.patience_s / old.patience_s < 2 or any(
        max(abs(a.bits - b.bits), abs(a.floor_bits - b.floor_bits)) > _NOTABLE_BITS
        or (a.bits < MAX_BITS) != (b.bits < MAX_BITS)
        for a, b in zip(old.rates, new.rates, strict=True)
    )

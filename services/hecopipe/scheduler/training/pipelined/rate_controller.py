"""Choosing a pipeline's bits per value from the nodes' reports, and sending them to the nodes."""

from __future__ import annotations

import asyncio
import time
from itertools import count
from typing import NoReturn

from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowQueue, FlowRate, QueueReport, RateAdvice
from hecopipe.scheduler.adaptation.guard import QualityGuard, pipeline_damage
from hecopipe.scheduler.adaptation.policy import PrecisionPolicy
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.schema.plan import Flow, Plan
from hecopipe.schema.spec import TrainSpec

_COMPUTE_EMA_WEIGHT = 0.3
# Tolerance that a fast link left unused is spent over about the length of a fade.
_FADE_S, _MIN_FADE_STEPS = 10.0, 2.0


class RateController:
    def __init__(self, plan: Plan, spec: TrainSpec, values_per_step: int) -> None:
        self._plan = plan
        self._guard = QualityGuard(spec, plan.flows, pipeline_damage(spec), plan.staleness)
        self._policy = PrecisionPolicy(
            values_per_step // plan.microbatches // plan.slices, self._guard.fixed
        )
        self._queues: dict[Flow, FlowQueue] = {}
        self._compute_s = 0.0
        self.reason = ""

    def on_queue_report(self, report: QueueReport) -> None:
        self._queues.update((queue.flow, queue) for queue in report.queues)

    def on_step(self, result: StepResult, microbatches: int) -> None:
        self._guard.observe_step(result.coded)
        compute_s = max(result.compute_s.values()) / microbatches
        weight = _COMPUTE_EMA_WEIGHT if self._compute_s else 1
        self._compute_s += weight * (compute_s - self._compute_s)

    async def run(self, exchange: Exchange) -> NoReturn:
        """Keep sending advice, once a first step has measured compute time and damage."""
        numbers, sending = count(1), dict[str, asyncio.Future[None]]()
        while True:
            await asyncio.sleep(QUEUE_REPORT_S)
            queues, self._queues = self._queues, {}
            if not (self._compute_s and self._plan.flows):
                continue
            step_s = self._compute_s * self._plan.microbatches * self._plan.slices
            now = time.monotonic()
            floors = self._guard.floors_now(max(_FADE_S / step_s, _MIN_FADE_STEPS))
            decision = self._policy.decide(now, queues.values(), floors, self._compute_s)
            self.reason, number = decision.reason, next(numbers)
            for node in self._plan.nodes:
                own = (flow for flow in floors if self._plan.ends_of(flow)[0] == node)
                rates = tuple(FlowRate(*flow, decision.bits[flow], floors[flow]) for flow in own)
                advice = RateAdvice(number, self._compute_s, rates, decision.channel_is_full)
                if node not in sending or sending[node].done():
                    sending[node] = exchange.send(node, advice)

"""Driving the guard and the policy with what the nodes report, and sending their advice."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import NoReturn

from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowQueue, FlowRate, QueueReport, RateAdvice
from hecopipe.scheduler.adaptation.guard import QualityGuard
from hecopipe.scheduler.adaptation.policy import PrecisionPolicy
from hecopipe.scheduler.state.recorder import StepResult
from hecopipe.schema.plan import Flow, Plan
from hecopipe.schema.spec import TrainSpec

_COMPUTE_WEIGHT = 0.3


class RateController:
    def __init__(
        self,
        plan: Plan,
        spec: TrainSpec,
        values_per_step: int,
        send: Callable[[str, RateAdvice], asyncio.Future[None]],
    ) -> None:
        self._plan, self._send = plan, send
        self._guard = QualityGuard(spec, plan.flows)
        self._policy = PrecisionPolicy(values_per_step // plan.microbatches, self._guard.fixed)
        self._queues: dict[Flow, FlowQueue] = {}
        self._compute_s = 0.0
        self._sending: dict[str, asyncio.Future[None]] = {}
        self.reason = ""

    def on_queue_report(self, pulse: QueueReport) -> None:
        self._queues.update((queue.flow, queue) for queue in pulse.queues)

    def on_step(self, taken: StepResult, microbatches: int) -> None:
        for coded in taken.coded:
            self._guard.observe(coded)
        compute_s = max(taken.compute_s.values()) / microbatches
        self._compute_s += (compute_s - self._compute_s) * (
            _COMPUTE_WEIGHT if self._compute_s else 1
        )

    async def run(self) -> NoReturn:
        """Until the first step has measured the stages and the damage, nodes keep the defaults."""
        numbers = count(1)
        while True:
            await asyncio.sleep(QUEUE_REPORT_S)
            queues, self._queues = self._queues, {}
            if not (self._compute_s and self._plan.flows):
                continue
            floors = self._guard.floors
            decision = self._policy.decide(
                time.monotonic(), queues.values(), floors, self._compute_s
            )
            self.reason, number = decision.reason, next(numbers)
            for node in self._plan.nodes:
                own = (flow for flow in floors if self._plan.ends_of(flow)[0] == node)
                rates = tuple(FlowRate(*flow, decision.bits[flow], floors[flow]) for flow in own)
                advice = RateAdvice(number, self._compute_s, rates, decision.channel_is_full)
                if node not in self._sending or self._sending[node].done():
                    self._sending[node] = self._send(node, advice)

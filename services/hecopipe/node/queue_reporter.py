"""A node's side of rate adaptation: it reports its tensors' delays, and applies the advice."""

from __future__ import annotations

import asyncio

from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.flows import OutgoingFlows
from hecopipe.pipeline.messages import QUEUE_REPORT_S, QueueReport, RateAdvice, TensorMessage
from hecopipe.schema.plan import Plan
from hecopipe.schema.status import SCHEDULER


class QueueReporter:
    def __init__(self, plan: Plan, node: str, exchange: Exchange) -> None:
        self._exchange, self._loop = exchange, asyncio.get_running_loop()
        ends = {flow: plan.ends_of(flow) for flow in plan.flows}
        self._receivers = {flow: to for flow, (by, to) in ends.items() if by == node}
        self._flows = OutgoingFlows()
        self.settings = self._flows.settings

    def on_sent(self, tensor: TensorMessage, delivered: asyncio.Future[None]) -> None:
        flow, flows, clock = tensor.flow, self._flows, self._loop.time
        flows.on_sent(clock(), flow, delivered, len(tensor.payload))
        delivered.add_done_callback(lambda _: flows.on_delivered(clock(), flow, delivered))

    def on_advice(self, advice: RateAdvice) -> None:
        self._flows.on_advice(advice)
        for receiver in self._receivers.values():
            self._exchange.connect(receiver).set_channel_full(advice.channel_is_full)

    async def run(self) -> None:
        previous = None
        while True:
            await asyncio.sleep(QUEUE_REPORT_S)
            rtts = {f: self._exchange.connect(to).empty_rtt_s for f, to in self._receivers.items()}
            queues = self._flows.queue_report(self._loop.time(), rtts)
            is_news = queues and not self._flows.is_in_known_fade
            if is_news and (previous is None or previous.done()):  # none pile up in an outage
                previous = self._exchange.send(SCHEDULER, QueueReport(queues))

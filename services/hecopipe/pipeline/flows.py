"""Tracking how long one node's outgoing tensors queue, and the bits per value to send them at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping

from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowQueue, RateAdvice
from hecopipe.schema.plan import Flow

_ADVICE_LIFE_S = 3 * QUEUE_REPORT_S


class OutgoingFlows:
    def __init__(self) -> None:
        self.bits: dict[Flow, float] = {}
        self._advice, self._advised_at = RateAdvice(0, 0.0, ()), 0.0
        # Each tensor's time (when it was sent, or what it took), size and precision.
        self._queued: dict[Flow, dict[Hashable, tuple[float, int, float]]] = defaultdict(dict)
        self._delivered: dict[Flow, list[tuple[float, int, float]]] = defaultdict(list)

    def on_sent(self, now: float, flow: Flow, key: Hashable, size: int) -> None:
        self._queued[flow][key] = now, size, self.bits.get(flow, 0.0)

    def on_delivered(self, now: float, flow: Flow, key: Hashable) -> None:
        sent_at, size, bits = self._queued[flow].pop(key)
        self._delivered[flow].append((now - sent_at, size, bits))

    def on_advice(self, now: float, advice: RateAdvice) -> None:
        if advice.number > self._advice.number:
            self._advice, self._advised_at = advice, now
            self.bits.update((rate.flow, rate.bits) for rate in advice.rates)

    def queue_report(self, now: float, empty_rtt_s: Mapping[Flow, float]) -> tuple[FlowQueue, ...]:
        """Return the queues since the last call; without recent advice, cut slow flows' bits."""
        found = (self._queue(now, flow, rtt_s) for flow, rtt_s in empty_rtt_s.items())
        queues = {queue.flow: queue for queue in found if queue}
        if now - self._advised_at > _ADVICE_LIFE_S:
            for rate in self._advice.rates:
                if rate.flow in queues and queues[rate.flow].wait_s > self._advice.patience_s:
                    self.bits[rate.flow] = rate.floor_bits
        return tuple(queues.values())

    def _queue(self, now: float, flow: Flow, rtt_s: float) -> FlowQueue | None:
        messages = self._delivered.pop(flow, [])
        # A tensor that is still queued counts once it is late: in an outage nothing else would.
        late_s = max((each[0] for each in messages), default=QUEUE_REPORT_S / 2 + rtt_s)
        waiting = ((now - at, size, bits) for at, size, bits in self._queued[flow].values())
        messages += [each for each in waiting if each[0] > late_s]
        if not messages:
            return None
        took_s, size, bits = (sum(column) / len(messages) for column in zip(*messages, strict=True))
        return FlowQueue(*flow, max(0.0, took_s - rtt_s), round(size), bits)

"""Tracking how long one node's outgoing tensors queue, and the bits per value to send them at."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from hecopipe.pipeline.messages import QUEUE_REPORT_S, FlowQueue, RateAdvice
from hecopipe.schema.plan import Flow


@dataclass
class CodecSettings:
    """How to code the next tensors. The event loop writes these, and the codec thread reads."""

    bits: dict[Flow, float] = field(default_factory=dict)
    is_light: bool = False


class OutgoingFlows:
    def __init__(self) -> None:
        self.settings = CodecSettings()
        self._advice = RateAdvice(0, 0.0, ())
        self._late: set[Flow] = set()
        # Each tensor's time (when it was sent, or what it took), size and precision.
        self._queued: dict[Flow, dict[Hashable, tuple[float, int, float]]] = defaultdict(dict)
        self._delivered: dict[Flow, list[tuple[float, int, float]]] = defaultdict(list)

    def on_sent(self, now: float, flow: Flow, key: Hashable, size: int) -> None:
        self._queued[flow][key] = now, size, self.settings.bits.get(flow, 0.0)

    def on_delivered(self, now: float, flow: Flow, key: Hashable) -> None:
        sent_at, size, bits = self._queued[flow].pop(key)
        self._delivered[flow].append((now - sent_at, size, bits))

    def on_advice(self, advice: RateAdvice) -> None:
        if advice.number > self._advice.number:
            self._advice = advice
            self._update_settings()

    def queue_report(self, now: float, empty_rtt_s: Mapping[Flow, float]) -> tuple[FlowQueue, ...]:
        """Return the queues since the last call.

        A late flow drops to its floor at once, since advice would be as late as its tensors.
        """
        found = (self._queue(now, flow, rtt_s) for flow, rtt_s in empty_rtt_s.items())
        queues = tuple(filter(None, found))
        self._late -= {queue.flow for queue in queues}
        self._late |= {queue.flow for queue in queues if queue.wait_s > self._advice.patience_s}
        self._update_settings()
        return queues

    @property
    def is_in_known_fade(self) -> bool:
        """Whether tensors are late, and the scheduler has already done all that it can."""
        return bool(self._late) and self._advice.channel_is_full

    def _update_settings(self) -> None:
        self.settings.is_light = self._advice.codes_lightly
        for rate in self._advice.rates:
            self.settings.bits[rate.flow] = (
                rate.floor_bits if rate.flow in self._late else rate.bits
            )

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

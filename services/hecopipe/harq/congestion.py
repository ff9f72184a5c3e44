"""Congestion control after BBR (Cardwell and others, 2016).

The path is modelled by two measurements: its highest recent delivery rate and its lowest recent
round trip. Their product is what it holds without a queue. Loss is not taken for congestion.

BBR's cycle of pacing gains is left out. It finds a quarter more capacity every eight round trips,
while a radio's rate, and a link's share of the channel, change severalfold in a second. Here the
window always allows a short queue, so free capacity shows in the very next round trip.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from hecopipe.harq.packets import MAX_PACKET_BYTES

_RATE_ROUNDS = 10
_MIN_RTT_LIFE_S = 10.0
_DRAIN_S = 0.05
_MAX_COMPENSATED_LOSS = 0.3
_MAX_WINDOW_BYTES = 4 << 20


@dataclass(frozen=True)
class PathKind:
    loses_packets: bool
    queue_s: float  # the queue that the window allows
    min_window_bytes: int
    initial_window_bytes: int


DATAGRAMS = PathKind(True, 0.025, 8 * MAX_PACKET_BYTES, 32 * MAX_PACKET_BYTES)
# TCP has congestion control of its own. This window only keeps its buffer short, so that
# priorities count, while leaving room for a retransmission timeout.
STREAM = PathKind(False, 0.3, 96 << 10, 256 << 10)


class Congestion:
    def __init__(self, kind: PathKind) -> None:
        self.kind = kind
        self.window_bytes = kind.initial_window_bytes
        self.min_rtt_s, self._min_rtt_at = math.inf, 0.0
        self._round_rates: deque[float] = deque([0.0], maxlen=_RATE_ROUNDS)
        self._round_began_at = 0.0
        self._round_rtt_s = math.inf
        self._drain_began_at: float | None = None
        self._drain_rtt_s = math.inf

    @property
    def rate(self) -> float:
        """The highest recent delivery rate, in bytes per second."""
        return max(self._round_rates)

    def on_sample(
        self, now: float, sent_at: float, rate: float, loss: float, *, app_limited: bool
    ) -> None:
        """Update the window for an acknowledged packet. An app-limited `rate` may be too low."""
        rtt_s = now - sent_at
        self._update_min_rtt(now, sent_at)
        queue_s = max(self.kind.queue_s, self.min_rtt_s / 2)
        is_queued = rtt_s > self.min_rtt_s + 2 * queue_s
        if self._drain_began_at is None and (not app_limited or is_queued or rate > self.rate):
            self._update_rate(now, sent_at, rate, queue_s)
        if not self.rate:
            return
        # What is lost at random has taken its time on the air, and its place in the window.
        air_rate = self.rate / (1 - min(loss, _MAX_COMPENSATED_LOSS))
        draining = self._drain_began_at is not None
        window = air_rate * (self.min_rtt_s / 2 if draining else self.min_rtt_s + queue_s)
        if not (draining or is_queued or len(self._round_rates) > 2):
            window = max(window, self.kind.initial_window_bytes)
        self.window_bytes = int(min(max(window, self.kind.min_window_bytes), _MAX_WINDOW_BYTES))

    def _update_rate(self, now: float, sent_at: float, rate: float, queue_s: float) -> None:
        rates = self._round_rates
        if sent_at >= self._round_began_at:
            if self.min_rtt_s + 2 * queue_s < self._round_rtt_s < math.inf:
                # A whole round trip stood in a long queue, so earlier, faster rates are stale.
                while len(rates) > 1:
                    rates.popleft()
            rates.append(0.0)
            self._round_began_at, self._round_rtt_s = now, math.inf
        rates[-1] = max(rates[-1], rate)
        self._round_rtt_s = min(self._round_rtt_s, now - sent_at)

    def _update_min_rtt(self, now: float, sent_at: float) -> None:
        """Track the lowest RTT, and now and then drain our own queue to see it (ProbeRTT)."""
        rtt_s = now - sent_at
        if rtt_s <= self.min_rtt_s + self.kind.queue_s / 4:
            self.min_rtt_s, self._min_rtt_at = min(rtt_s, self.min_rtt_s), now
            self._drain_began_at = None
        elif self._drain_began_at is not None:
            self._drain_rtt_s = min(self._drain_rtt_s, rtt_s)
            if sent_at > self._drain_began_at + _DRAIN_S:
                self.min_rtt_s, self._min_rtt_at = self._drain_rtt_s, now
                self._drain_began_at = None
        elif now - self._min_rtt_at > _MIN_RTT_LIFE_S and self.kind.loses_packets:
            self._drain_began_at, self._drain_rtt_s = now, rtt_s

"""Packets in flight: RTT and delivery rate estimates, pacing, and the probe timeout."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from hecopipe.harq.congestion import Congestion, PathKind
from hecopipe.harq.packets import MAX_PACKET_BYTES, WRAP, Feedback
from hecopipe.harq.redundancy import LossEstimate

_INITIAL_RTT_S = 0.03
_PROBE_EVERY_S = 0.1
_LONG_SILENCE_S = 60.0
_PACING_GAIN = 1.5
# Paced bursts are large enough that the timer is cheap.
_BURST_S, _MIN_BURST_BYTES = 0.01, 4 * MAX_PACKET_BYTES


class _Delivered(NamedTuple):
    """The latest feedback's counters, and when the packet that it acknowledged was sent."""

    received_bytes: int
    clock_us: int
    sent_at: float


# Packet number, time sent, bytes, the feedback before it, and whether the sender was app-limited
# since then. A plain tuple costs much less to make than a named one.
_Sent = tuple[int, float, int, _Delivered | None, bool]


class SentPackets:
    def __init__(self, kind: PathKind) -> None:
        self.next_sequence = 1
        self.largest_acked = 0
        self.bytes = 0
        self._sent: deque[_Sent] = deque()
        self._received_packets = 0
        self._delivered: _Delivered | None = None
        self._sent_at = self._heard_at = 0.0
        self._waiting_since: float | None = None
        self._probes = 0
        self._app_limited_at = self.next_burst_at = -math.inf
        self.use_path(kind)

    def use_path(self, kind: PathKind) -> None:
        """Reset all estimates for a new path, and take no samples from the old one's packets."""
        self.congestion, self.loss = Congestion(kind), LossEstimate()
        self.rtt_s, self._latest_rtt_s, self._rttvar_s = _INITIAL_RTT_S, _INITIAL_RTT_S, 0.01
        self._has_rtt = False
        self._trusted_from = self.next_sequence
        self._delivered = None

    @property
    def room_bytes(self) -> int:
        return self.congestion.window_bytes - self.bytes

    @property
    def pacing_rate(self) -> float:
        rtt_s = max(min(self.rtt_s, self._latest_rtt_s), 1e-4)
        return _PACING_GAIN * self.congestion.window_bytes / rtt_s

    def burst_bytes(self, now: float) -> float:
        """Return how many bytes pacing allows now."""
        size = max(self.pacing_rate * _BURST_S, _MIN_BURST_BYTES)
        return size if now >= self.next_burst_at else 0.0

    def on_burst(self, now: float, size: int) -> None:
        # Short bursts, such as single small messages, may follow each other at once.
        self.next_burst_at = max(self.next_burst_at, now - _BURST_S / 2) + size / self.pacing_rate

    def silent_s(self, now: float) -> float:
        return 0.0 if self._waiting_since is None else now - self._waiting_since

    def probe_at(self) -> float:
        """Return when the probe timeout fires, if anything is still unacknowledged by then."""
        last = max(self._sent_at, self._heard_at)
        if not self._probes:
            late_s = self.rtt_s + max(4 * self._rttvar_s, self.rtt_s / 4, 0.005)
            return last + min(1.0, late_s if self.congestion.kind.loses_packets else late_s + 0.2)
        # Hardly any back-off: a probe is tiny, and the first to get through ends an outage.
        if self.silent_s(last) > _LONG_SILENCE_S:
            return last + 1.0
        quick_s = max(self.rtt_s, 0.005) * self._probes
        return last + max(min(quick_s, _PROBE_EVERY_S), min(self.rtt_s / 4, 2 * _PROBE_EVERY_S))

    def on_sent(self, now: float, size: int) -> None:
        if self._waiting_since is None:
            self._waiting_since = now
        before = self._delivered
        app_limited = before is None or before.sent_at <= self._app_limited_at
        self._sent.append((self.next_sequence, now, size, before, app_limited))
        self.next_sequence += 1
        self.bytes += size
        self._sent_at = now

    def on_probe(self, now: float, size: int) -> None:
        self._probes += 1
        if self._probes < 8:
            self.on_sent(now, size)
        else:  # an outage of any length takes no more memory
            self.next_sequence += 1
            self._sent_at = now

    def on_app_limited(self, now: float) -> None:
        """Record that the window has room but the sender has no data."""
        self._app_limited_at = now

    def on_idle(self) -> None:
        """Stop waiting: all messages are delivered, even if repair packets are unacknowledged."""
        self._waiting_since = None

    def on_feedback(self, now: float, feedback: Feedback) -> None:
        was_outage = self.silent_s(now) > max(0.25, 3 * self.rtt_s) and self._probes > 2
        packets = feedback.highest_sequence - self.largest_acked
        arrived = (feedback.received_packets - self._received_packets) % WRAP
        trusted = self.largest_acked + 1 >= self._trusted_from and not was_outage
        self.largest_acked = feedback.highest_sequence
        self._received_packets = feedback.received_packets
        last = None
        while self._sent and self._sent[0][0] <= self.largest_acked:
            last = self._sent.popleft()
            self.bytes -= last[2]
        self._heard_at, self._probes = now, 0
        self._waiting_since = now if self._sent else None
        if was_outage:
            self._trusted_from, self._delivered = self.next_sequence, None
        if trusted and packets:
            self.loss.add(packets, max(0, packets - arrived))
        if last and last[0] == self.largest_acked >= self._trusted_from:
            self._sample(now, last, feedback)

    def _sample(self, now: float, packet: _Sent, feedback: Feedback) -> None:
        _, sent_at, _, before, app_limited = packet
        after = self._delivered = _Delivered(feedback.received_bytes, feedback.clock_us, sent_at)
        rtt_s = self._latest_rtt_s = now - sent_at
        if not self._has_rtt:
            self.rtt_s, self._rttvar_s, self._has_rtt = rtt_s, rtt_s / 2, True
        self._rttvar_s += (abs(rtt_s - self.rtt_s) - self._rttvar_s) / 4
        self.rtt_s += (rtt_s - self.rtt_s) / 8
        rate = 0.0
        if before is not None:
            # The receiver's clock is immune to ACK compression; the send rate is an upper bound.
            arrival_s = (after.clock_us - before.clock_us) % WRAP / 1e6
            seconds = max(arrival_s, after.sent_at - before.sent_at, 1e-4)
            rate = (after.received_bytes - before.received_bytes) % WRAP / seconds
        self.congestion.on_sample(now, sent_at, rate, self.loss.share, app_limited=app_limited)

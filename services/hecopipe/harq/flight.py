"""Packets in flight: RTT and delivery rate estimates, pacing, and the probe timeout."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from hecopipe.harq.congestion import Congestion, PathKind, Sample
from hecopipe.harq.packets import MAX_PACKET_BYTES, WRAP, Feedback
from hecopipe.harq.redundancy import LossEstimate

_INITIAL_RTT_S = 0.03
_PROBE_EVERY_S, _SLOW_PROBE_EVERY_S = 0.1, 0.5
_LONG_SILENCE_S = 60.0
_PACING_GAIN = 1.5
_MIN_SAMPLE_S = 0.012  # over less time, jitter would decide the rate
_OVERFULL = 1.25
# Paced bursts are large enough that the timer is cheap.
_BURST_S, _MIN_BURST_BYTES = 0.01, 4 * MAX_PACKET_BYTES


class _Delivered(NamedTuple):
    """The latest feedback's counters, and when the packet that it acknowledged was sent."""

    received_bytes: int
    clock_us: int
    sent_at: float


# Packet number, time sent, bytes, the feedback before it, when the sender was last app-limited,
# and the bytes ahead of it. A plain tuple costs much less to make than a named one.
_Sent = tuple[int, float, int, _Delivered | None, float, int]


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
        self._first_of_run: _Delivered | None = None  # since the sender was last app-limited
        self._after_drain: float = self.next_sequence  # the packet that measures the empty path

    @property
    def room_bytes(self) -> int:
        return 0 if self.congestion.wants_drain else self.congestion.window_bytes - self.bytes

    @property
    def wants_feedback(self) -> bool:
        """Whether the next packet must ask for feedback, since it measures the empty path."""
        return self.next_sequence == self._after_drain and self.congestion.kind.loses_packets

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
        return last + max(min(quick_s, _PROBE_EVERY_S), min(self.rtt_s / 2, _SLOW_PROBE_EVERY_S))

    def on_sent(self, now: float, size: int) -> None:
        if self._waiting_since is None:
            self._waiting_since = now
        self._sent.append(
            (self.next_sequence, now, size, self._delivered, self._app_limited_at, self.bytes)
        )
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
        self._end_drain()

    def _end_drain(self) -> None:
        if self.congestion.wants_drain:
            self.congestion.wants_drain, self._after_drain = False, self.next_sequence

    def on_feedback(self, now: float, feedback: Feedback) -> None:
        was_outage = self.silent_s(now) > max(0.25, 3 * self.rtt_s) and self._probes > 2
        packets = feedback.highest_sequence - self.largest_acked
        arrived = (feedback.received_packets - self._received_packets) % WRAP
        trusted = self.largest_acked + 1 >= self._trusted_from and not was_outage
        self.largest_acked = feedback.highest_sequence
        self._received_packets = feedback.received_packets
        last, ahead_bytes = None, 0
        while self._sent and self._sent[0][0] <= self.largest_acked:
            last = self._sent.popleft()
            self.bytes -= last[2]
            ahead_bytes = max(ahead_bytes, last[5])
        self._heard_at, self._probes = now, 0
        self._waiting_since = now if self._sent else None
        if was_outage:
            if last and last[0] == self.largest_acked:
                # It was only late. If round trips stay this long, they must not all be outages.
                self._update_rtt(min(now - last[1], 8 * self.rtt_s))
            self._trusted_from, self._delivered, self._first_of_run = self.next_sequence, None, None
        lost = max(0, packets - arrived) if trusted else 0
        if last and last[0] == self.largest_acked >= self._trusted_from:
            self._sample(now, last, feedback, saw_loss=lost > 0)
        # Loss among packets that overfilled the window is likely our own queue's. Repair sent up
        # front would only add to it.
        if trusted and ahead_bytes <= _OVERFULL * self.congestion.window_bytes:
            self.loss.add(packets, lost)
        if not self._sent:
            self._end_drain()

    def _update_rtt(self, rtt_s: float) -> None:
        if not self._has_rtt:
            self.rtt_s, self._rttvar_s, self._has_rtt = rtt_s, rtt_s / 2, True
        self._rttvar_s += (abs(rtt_s - self.rtt_s) - self._rttvar_s) / 4
        self.rtt_s += (rtt_s - self.rtt_s) / 8

    def _sample(self, now: float, packet: _Sent, feedback: Feedback, *, saw_loss: bool) -> None:
        sequence, sent_at, _, before, limited_at, ahead_bytes = packet
        after = self._delivered = _Delivered(feedback.received_bytes, feedback.clock_us, sent_at)
        self._latest_rtt_s = now - sent_at
        self._update_rtt(self._latest_rtt_s)
        app_limited = before is None or before.sent_at <= limited_at
        first = self._first_of_run
        if first is None or first.sent_at <= limited_at:
            self._first_of_run = after
        elif app_limited and self.congestion.kind.loses_packets:
            run_s = (after.clock_us - first.clock_us) % WRAP / 1e6
            # A message sent from idle may be over in a round trip, but shows the rate itself.
            if run_s >= _MIN_SAMPLE_S:
                before, app_limited = first, False
        rate = 0.0
        if before is not None:
            # The receiver's clock is immune to ACK compression; the send rate is an upper bound.
            arrival_s = (after.clock_us - before.clock_us) % WRAP / 1e6
            seconds = max(arrival_s, after.sent_at - before.sent_at, 1e-4)
            rate = (after.received_bytes - before.received_bytes) % WRAP / seconds
        # The receiver answers once for a batch, so the packet may be a later one than was asked.
        follows_drain = sequence >= self._after_drain
        if follows_drain:
            self._after_drain = math.inf
        sample = Sample(
            sent_at, feedback.clock_us, ahead_bytes, rate, app_limited, saw_loss, follows_drain
        )
        self.congestion.on_sample(now, sample, self.loss.share)

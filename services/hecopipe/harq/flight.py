"""Packets in flight, and what their confirmation says about the path."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from hecopipe.harq.congestion import Congestion, PathKind
from hecopipe.harq.packets import WRAP, Feedback
from hecopipe.harq.redundancy import LossEstimate

_FIRST_RTT_S = 0.03
_PROBE_EVERY_S = 0.1
_LONG_SILENCE_S = 60.0
_PACING_GAIN = 1.5


class _Delivered(NamedTuple):
    """The latest feedback, and when the packet that it confirmed was sent."""

    received_bytes: int
    clock_us: int
    sent_at: float


class _Sent(NamedTuple):
    sequence: int
    at: float
    size: int
    before: _Delivered | None
    had_more: bool  # the sender has had data waiting for all the time that `before` spans


class SentPackets:
    def __init__(self, kind: PathKind) -> None:
        self.next_sequence = 1
        self.confirmed_sequence = 0
        self.bytes = 0
        self._sent: deque[tuple[int, float, int, _Delivered | None, bool]] = deque()  # as _Sent
        self._received_packets = 0
        self._delivered: _Delivered | None = None
        self._sent_at = self._heard_at = 0.0
        self._waiting_since: float | None = None
        self._probes = 0
        self._ran_dry_at = -math.inf
        self.use_path(kind)

    def use_path(self, kind: PathKind) -> None:
        """Nothing is known of a new path, and what is in flight on the old one says nothing."""
        self.congestion, self.loss = Congestion(kind), LossEstimate()
        self.rtt_s, self._latest_rtt_s, self._rtt_spread_s = _FIRST_RTT_S, _FIRST_RTT_S, 0.01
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

    def silent_s(self, now: float) -> float:
        return 0.0 if self._waiting_since is None else now - self._waiting_since

    def probe_at(self) -> float:
        """When to ask for feedback, if there is still something to wait for then."""
        last = max(self._sent_at, self._heard_at)
        if not self._probes:
            late_s = self.rtt_s + max(4 * self._rtt_spread_s, self.rtt_s / 4, 0.005)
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
        had_more = before is not None and before.sent_at > self._ran_dry_at
        self._sent.append((self.next_sequence, now, size, before, had_more))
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

    def on_ran_dry(self, now: float) -> None:
        """The window has room and the sender nothing to put in it."""
        self._ran_dry_at = now

    def on_idle(self) -> None:
        """All is delivered. Spare packets may still be unconfirmed, but nobody waits for them."""
        self._waiting_since = None

    def on_feedback(self, now: float, feedback: Feedback) -> None:
        was_outage = self.silent_s(now) > max(0.25, 3 * self.rtt_s) and self._probes > 2
        packets = feedback.highest_sequence - self.confirmed_sequence
        arrived = (feedback.received_packets - self._received_packets) % WRAP
        trusted = self.confirmed_sequence + 1 >= self._trusted_from and not was_outage
        self.confirmed_sequence = feedback.highest_sequence
        self._received_packets = feedback.received_packets
        last = None
        while self._sent and self._sent[0][0] <= self.confirmed_sequence:
            last = self._sent.popleft()
            self.bytes -= last[2]
        newest = _Sent(*last) if last else None
        self._heard_at, self._probes = now, 0
        self._waiting_since = now if self._sent else None
        if was_outage:
            self._trusted_from, self._delivered = self.next_sequence, None
        if trusted and packets:
            self.loss.add(packets, max(0, packets - arrived))
        if newest and newest.sequence == self.confirmed_sequence >= self._trusted_from:
            self._delivered = _Delivered(feedback.received_bytes, feedback.clock_us, newest.at)
            self._sample(now, newest, self._delivered)

    def _sample(self, now: float, packet: _Sent, after: _Delivered) -> None:
        rtt_s = self._latest_rtt_s = now - packet.at
        if not self._has_rtt:
            self.rtt_s, self._rtt_spread_s, self._has_rtt = rtt_s, rtt_s / 2, True
        self._rtt_spread_s += (abs(rtt_s - self.rtt_s) - self._rtt_spread_s) / 4
        self.rtt_s += (rtt_s - self.rtt_s) / 8
        rate, before = 0.0, packet.before
        if before is not None:
            # By the receiver's clock, which bunched feedback cannot fool; and never faster than
            # the packets were sent.
            arrival_s = (after.clock_us - before.clock_us) % WRAP / 1e6
            seconds = max(arrival_s, after.sent_at - before.sent_at, 1e-4)
            rate = (after.received_bytes - before.received_bytes) % WRAP / seconds
        self.congestion.on_sample(now, packet.at, rate, self.loss.share, had_more=packet.had_more)

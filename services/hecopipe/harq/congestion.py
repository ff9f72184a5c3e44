"""Congestion control after BBR (Cardwell and others, 2016).

The path is modelled by two measurements: its highest recent delivery rate and its lowest recent
round trip. Their product is what it holds without a queue. Loss is not taken for congestion.

BBR's cycle of pacing gains is left out. It finds a quarter more capacity every eight round trips,
while a radio's rate, and a link's share of the channel, change severalfold in a second. Here the
window always allows a short queue, so free capacity shows in the very next round trip.

A queue that stays long after our own packets have left it is another flow's. Against such a flow a
short queue would get almost nothing, so the window then follows loss as TCP's does, like the
competitive mode of Copa (Arun and Balakrishnan, 2018).
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from hecopipe.harq.packets import MAX_PACKET_BYTES, WRAP

_RATE_ROUNDS = 10
_QUEUE_PER_RTT = 0.75
_MIN_RTT_LIFE_S = 10.0
_COMPETING_MIN_RTT_LIFE_S = 60.0
# How long a queue stands before we drain ours to see whose it is: at first, and on later looks.
_FIRST_DRAIN_S, _NEXT_DRAIN_S = 0.5, 4.0
# Waiting a turn on a shared channel takes a packet or two at our own rate, and is not a queue.
_FOREIGN_QUEUE_BYTES = 3.5 * MAX_PACKET_BYTES
_MAX_COMPETING_LOSS = 0.03  # more would keep a window that follows loss shut
_BACK_OFF = 0.7  # cubic's
_GROWTH_BYTES = 1.5 * MAX_PACKET_BYTES  # in a round trip
_STARTING_CUTS = 3  # the queue is full already, so the first loss may come at once
_MAX_COMPENSATED_LOSS = 0.3
_MAX_WINDOW_BYTES = 4 << 20


@dataclass(frozen=True)
class PathKind:
    loses_packets: bool
    queue_s: float  # the queue that the window allows
    min_window_bytes: int
    initial_window_bytes: int


DATAGRAMS = PathKind(True, 0.025, 8 * MAX_PACKET_BYTES, 20 * MAX_PACKET_BYTES)
# TCP has congestion control of its own. This window only keeps its buffer short, so that
# priorities count, while leaving room for a retransmission timeout.
STREAM = PathKind(False, 0.3, 96 << 10, 256 << 10)


class Sample(NamedTuple):
    """What one acknowledged packet says about the path."""

    sent_at: float
    arrived_us: int  # by the receiver's clock
    ahead_bytes: int  # in flight when it was sent
    rate: float
    app_limited: bool  # if so, `rate` may be too low
    saw_loss: bool
    follows_drain: bool


class Congestion:
    def __init__(self, kind: PathKind) -> None:
        self.kind = kind
        self.window_bytes = kind.initial_window_bytes
        self.wants_drain = False  # send nothing until all in flight has arrived
        self.min_rtt_s, self._min_rtt_at = math.inf, 0.0
        self.lowest_rtt_s = math.inf  # ever: on a busy channel, `min_rtt_s` includes queues
        self._round_rates: deque[float] = deque([0.0], maxlen=_RATE_ROUNDS)
        self._round_began_at = 0.0
        self._round_rtt_s = math.inf
        self._empty_transit_us = 0  # the one-way delay without a queue, plus the clocks' offset
        self._drain_at, self._drained_at = math.inf, 0.0
        self._is_starting, self._first_sample_at = True, math.inf
        self._loss_window: _LossWindow | None = None  # while we compete with another flow
        self._competed_at, self._rate_at_drain = -math.inf, 0.0

    @property
    def rate(self) -> float:
        """The highest recent delivery rate, in bytes per second."""
        return max(self._round_rates)

    @property
    def is_competing(self) -> bool:
        return self._loss_window is not None

    @property
    def spare_bytes(self) -> float:
        """The part of the window that the path does not hold without a queue."""
        return self.window_bytes - self.rate * self.lowest_rtt_s if self.rate else 0.0

    @property
    def _queue_s(self) -> float:
        return max(self.kind.queue_s, _QUEUE_PER_RTT * self.lowest_rtt_s)

    def on_sample(self, now: float, sample: Sample, loss: float) -> None:
        """Update the window for an acknowledged packet, at a share `loss` of random loss."""
        kind, rtt_s = self.kind, now - sample.sent_at
        self._first_sample_at = min(self._first_sample_at, now)
        self.lowest_rtt_s = min(self.lowest_rtt_s, rtt_s)
        self._watch_queue(now, sample, loss)
        is_queued = rtt_s > self.min_rtt_s + 2 * self._queue_s
        is_usable = not sample.app_limited or sample.rate > self.rate
        # After a fade, an app-limited link may get no better sample than one from a full queue.
        is_usable |= is_queued and (sample.saw_loss or not kind.loses_packets)
        is_usable |= rtt_s > self.min_rtt_s + 4 * self._queue_s
        if is_usable and not sample.follows_drain:
            self._update_rate(now, sample.sent_at, sample.rate)
        if not self.rate:
            return
        # What is lost at random has taken its time on the air, and its place in the window.
        air_rate = self.rate / (1 - min(loss, _MAX_COMPENSATED_LOSS))
        window = air_rate * (self.min_rtt_s + self._queue_s)
        self._is_starting &= not is_queued and len(self._round_rates) <= 2
        if self._is_starting:
            window = max(window, kind.initial_window_bytes)
        if self._loss_window:
            self._loss_window.update(now, sample)
            window = max(window, self._loss_window.bytes)
        self.window_bytes = int(min(max(window, kind.min_window_bytes), _MAX_WINDOW_BYTES))

    def _update_rate(self, now: float, sent_at: float, rate: float) -> None:
        rates = self._round_rates
        if sent_at >= self._round_began_at:
            if self.min_rtt_s + 2 * self._queue_s < self._round_rtt_s < math.inf:
                # A whole round trip stood in a long queue, so earlier, faster rates are stale.
                while len(rates) > 1:
                    rates.popleft()
            rates.append(0.0)
            self._round_began_at, self._round_rtt_s = now, math.inf
        rates[-1] = max(rates[-1], rate)
        self._round_rtt_s = min(self._round_rtt_s, now - sent_at)

    def _watch_queue(self, now: float, sample: Sample, loss: float) -> None:
        """Track the lowest RTT, and drain our own queue to see what is left (ProbeRTT)."""
        rtt_s = now - sample.sent_at
        transit_us = sample.arrived_us - round(sample.sent_at * 1e6)
        if rtt_s <= self.min_rtt_s + self.kind.queue_s / 4:
            self._on_empty_path(now, min(rtt_s, self.min_rtt_s), transit_us)
            return
        if not self.kind.loses_packets:
            return
        # One way only: a queue on the way back delays feedback, but takes nothing from our data.
        queued_s = ((transit_us - self._empty_transit_us + WRAP // 2) % WRAP - WRAP // 2) / 1e6
        if queued_s < 0:
            self._empty_transit_us = transit_us
        if self._loss_window:
            self._competed_at = now
            is_lossy = sample.follows_drain and loss > _MAX_COMPETING_LOSS
            if queued_s < self._queue_s / 2 or is_lossy:
                self._loss_window, self._drain_at = None, now + _FIRST_DRAIN_S
        elif queued_s < self._queue_s:
            self._drain_at = max(self._drain_at, now + _FIRST_DRAIN_S)
        has_competed = now - self._competed_at < _MIN_RTT_LIFE_S
        life_s = _COMPETING_MIN_RTT_LIFE_S if has_competed else _MIN_RTT_LIFE_S
        is_stale = now - self._min_rtt_at > life_s
        if not sample.follows_drain:
            if now > self._drained_at + _FIRST_DRAIN_S and (is_stale or self._is_drain_due(now)):
                self.wants_drain, self._drained_at, self._drain_at = True, now, now + _NEXT_DRAIN_S
                self._rate_at_drain = self.rate
        elif is_stale:
            self._on_empty_path(now, rtt_s, transit_us)
        elif loss <= _MAX_COMPETING_LOSS and self._is_foreign(queued_s):
            self._loss_window = self._loss_window or _LossWindow(now, self.window_bytes)

    def _is_drain_due(self, now: float) -> bool:
        if now > self._drain_at:
            return True
        if self._loss_window:
            return False
        if self.rate < self._rate_at_drain / 2:
            return True  # a fade, or another flow is pushing us out
        # A long path may only never have been seen empty, and the window would then starve others.
        is_long = self.lowest_rtt_s > 2 * self.kind.queue_s
        return is_long and now - self._drained_at > (now - self._first_sample_at) / 3

    def _is_foreign(self, queued_s: float) -> bool:
        return queued_s > self._queue_s and queued_s * self._rate_at_drain > _FOREIGN_QUEUE_BYTES

    def _on_empty_path(self, now: float, rtt_s: float, transit_us: int) -> None:
        self.min_rtt_s, self._min_rtt_at, self._empty_transit_us = rtt_s, now, transit_us
        self.wants_drain, self._drain_at = False, now + _FIRST_DRAIN_S
        self._loss_window, self._rate_at_drain = None, 0.0


class _LossWindow:
    """TCP's slow start, additive increase and multiplicative decrease."""

    def __init__(self, now: float, size: float) -> None:
        self.bytes = size
        self._cuts = 0
        self._grown_at = self._cut_at = now

    def update(self, now: float, sample: Sample) -> None:
        if sample.saw_loss and sample.sent_at >= self._cut_at:
            self.bytes *= _BACK_OFF
            self._cuts, self._grown_at, self._cut_at = self._cuts + 1, now, now
        elif sample.sent_at >= self._grown_at and sample.ahead_bytes > self.bytes / 2:
            growth = self.bytes / 2 if self._cuts < _STARTING_CUTS else _GROWTH_BYTES
            self.bytes += growth
            self._grown_at = now

"""Spreading packets over time, in bursts large enough that the timer is cheap."""

from __future__ import annotations

import math

from hecopipe.harq.packets import MAX_PACKET_BYTES

_BURST_S = 0.01
_MIN_BURST_BYTES = 4 * MAX_PACKET_BYTES


class Pacer:
    def __init__(self) -> None:
        self.next_burst_at = -math.inf

    def allowance(self, now: float, rate: float) -> float:
        """Bytes that may go now, at `rate` bytes per second."""
        return max(rate * _BURST_S, _MIN_BURST_BYTES) if now >= self.next_burst_at else 0.0

    def on_burst(self, now: float, size: int, rate: float) -> None:
        # Short bursts, such as single small messages, may follow each other at once.
        self.next_burst_at = max(self.next_burst_at, now - _BURST_S / 2) + size / rate

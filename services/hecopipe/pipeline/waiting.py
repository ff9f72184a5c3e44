"""Telling the time that a stage waits for a link from the time that it waits for other stages."""

from __future__ import annotations

from collections import defaultdict, deque

# Few enough that two clocks hardly drift apart meanwhile.
_RECENT_TENSORS = 128


class LinkWaitMeter:
    """Adds up a stage's idle time during which a tensor for it had been sent, and had not arrived.

    Clocks are not synchronized, so a link's quickest recent tensor is taken for half a round trip.
    """

    def __init__(self) -> None:
        self._delays_s: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_TENSORS))
        self._idle_since: float | None = None
        self._waited_s = 0.0

    def on_advance(self, now: float, *, worked: bool) -> None:
        self._idle_since = None if worked else self._idle_since or now

    def on_tensor(self, now: float, sender: str, sent_at: float, rtt_s: float) -> None:
        (delays_s := self._delays_s[sender]).append(now - sent_at)
        if self._idle_since is not None and self._idle_since < now:
            self._waited_s += min(now - self._idle_since, delays_s[-1] - min(delays_s) + rtt_s / 2)
            self._idle_since = now

    def take_waited_s(self) -> float:
        waited_s, self._waited_s = self._waited_s, 0.0
        return waited_s

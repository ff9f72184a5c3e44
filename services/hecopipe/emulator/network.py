"""Packets between hosts. Each direction is a drop-tail queue, then air time, then loss, then delay.

So a lost packet has used the channel, and loss hits acknowledgements too.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import Scenario

T = TypeVar("T")

_MIN_QUEUE_PACKETS = 16


@dataclass
class _Channel(Generic[T]):
    """Sends one packet at a time, in turn among the directions that have any."""

    free_at: float = -math.inf
    backlog: deque[_Direction[T]] = field(default_factory=deque)


@dataclass
class _Direction(Generic[T]):
    channel: _Channel[T]
    chance: random.Random
    fades: random.Random  # separate, so that a seed gives the same bursts whatever the traffic
    queue: deque[tuple[float, int, T]] = field(default_factory=deque)
    queued_bytes: int = 0
    last_arrival: float = -math.inf
    in_burst: bool = True  # it flips at once
    flip_at: float = 0.0


class Network(Generic[T]):
    """Carries packets. Until `begin` it has the scenario's mean rate, and no bursts or outages."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._seed = scenario, seed
        self._rate, self._origin = Rate.constant(scenario.rate.mean_mbit), 0.0
        self._has_begun = False
        self._outages: list[tuple[float, float]] = []
        self._directions: dict[tuple[Hashable, Hashable], _Direction[T]] = {}
        self._channels: list[_Channel[T]] = [_Channel()] if scenario.shared else []
        self._in_flight: list[tuple[float, int, T, bool]] = []
        self._order = count()
        self.cuts: set[tuple[Hashable, Hashable]] = set()  # directions that pass nothing
        self.bytes: Counter[str] = Counter()  # by fate: delivered, lost, dropped

    def begin(self, now: float) -> None:
        """Start the scenario's clock at `now`."""
        self._rate, self._origin, self._has_begun = self._scenario.rate, now, True
        for start, length in self._scenario.outages:
            self.add_outage(now + start, length)

    def add_outage(self, start: float, length_s: float) -> None:
        self._outages.append((start, start + length_s))

    def rate_at(self, now: float) -> float:
        return self._rate.at(now - self._origin)

    def offer(self, now: float, source: Hashable, target: Hashable, size: int, packet: T) -> bool:
        """Queue an IP packet of `size` bytes. Return False if it is dropped instead."""
        direction = self._directions.get((source, target)) or self._add_direction(source, target)
        room = self.rate_at(now) * self._scenario.queue_ms / 1e3 - direction.queued_bytes
        is_full = size > room and len(direction.queue) >= _MIN_QUEUE_PACKETS
        if is_full or (source, target) in self.cuts:
            self.bytes["dropped"] += size
            return False
        if not direction.queue:
            direction.channel.backlog.append(direction)
        direction.queue.append((now, size, packet))
        direction.queued_bytes += size
        return True

    def advance(self, now: float) -> list[tuple[T, bool]]:
        """Return the packets due by `now`, each with whether it arrived or was lost."""
        for channel in self._channels:
            # In the model's own time, so that a late call costs no capacity.
            while channel.backlog and channel.free_at <= now:
                self._transmit(channel.backlog.popleft())
        due = []
        while self._in_flight and self._in_flight[0][0] <= now:
            due.append(heapq.heappop(self._in_flight)[2:])
        return due

    def next_event_at(self) -> float:
        """Return the time by which `advance` must be called again."""
        scenario = self._scenario
        min_delay_s = max(0.0, scenario.delay_ms - scenario.jitter_ms) / 1e3
        soonest = self._in_flight[0][0] if self._in_flight else math.inf
        for channel in self._channels:
            if channel.backlog:
                start = max(channel.free_at, channel.backlog[0].queue[0][0])
                soonest = min(soonest, start + min(min_delay_s, 0.001))
        return soonest

    def _add_direction(self, source: Hashable, target: Hashable) -> _Direction[T]:
        if not self._scenario.shared:
            self._channels.append(_Channel())
        chance, fades = (random.Random(f"{self._seed}/{source}-{target}/{k}") for k in "pf")
        direction = self._directions[source, target] = _Direction(self._channels[-1], chance, fades)
        return direction

    def _transmit(self, direction: _Direction[T]) -> None:
        scenario, channel = self._scenario, direction.channel
        queued_at, size, packet = direction.queue.popleft()
        direction.queued_bytes -= size
        if direction.queue:
            channel.backlog.append(direction)
        start = max(channel.free_at, queued_at) - self._origin
        end = channel.free_at = self._origin + self._rate.finish(start, size)
        is_lost = direction.chance.random() < self._loss_at(direction, end)
        jitter_ms = direction.chance.uniform(-scenario.jitter_ms, scenario.jitter_ms)
        arrival = end + max(0.0, scenario.delay_ms + jitter_ms) / 1e3
        if not is_lost:  # jitter never reorders
            arrival = direction.last_arrival = max(direction.last_arrival, arrival)
        self.bytes["lost" if is_lost else "delivered"] += size
        heapq.heappush(self._in_flight, (arrival, next(self._order), packet, not is_lost))

    def _loss_at(self, direction: _Direction[T], time: float) -> float:
        if self._outages and any(start <= time < end for start, end in self._outages):
            return 1.0
        bursts = self._scenario.bursts
        if bursts is None or not self._has_begun:
            return self._scenario.loss
        while time - self._origin >= direction.flip_at:
            direction.in_burst = not direction.in_burst
            mean_ms = bursts.length_ms if direction.in_burst else bursts.apart_ms
            direction.flip_at += direction.fades.expovariate(1e3 / mean_ms)
        return bursts.loss if direction.in_burst else self._scenario.loss

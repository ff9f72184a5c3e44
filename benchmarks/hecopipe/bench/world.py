"""Run the link's sender and receiver in virtual time, over the emulator's network model."""

from __future__ import annotations

import heapq
import math
import random
from collections.abc import Callable
from functools import partial
from itertools import count

from hecopipe.emulator.network import Network
from hecopipe.emulator.scenario import Scenario
from hecopipe.harq.congestion import DATAGRAMS, PathKind
from hecopipe.harq.outgoing import Priority
from hecopipe.harq.packets import Buffer
from hecopipe.harq.receiver import Receiver
from hecopipe.harq.sender import Sender

HEADER_BYTES = 56  # the IP and UDP headers, and what sealing adds to a packet

Deliver = Callable[[bytes], None]


class SimulatedLink:
    def __init__(self, world: World, source: str, target: str, path: PathKind, coded: bool) -> None:
        self.world, self.source, self.target = world, source, target
        self.session = world.chance.getrandbits(64)
        self.sender, self.receiver = Sender(self.session, path, coded=coded), Receiver(self.session)
        self.received: list[Buffer] = []
        self.confirmed: dict[int, float] = {}  # the time of each confirmation, by message number
        self.sent_bytes = 0
        self.releases = True

    def send(self, data: bytes, priority: Priority = Priority.ACTIVATION) -> int:
        return self.sender.submit(self.world.now, data, priority)

    def pump(self) -> None:
        for packet in self.sender.packets(self.world.now):
            self.sent_bytes += len(packet)
            self.world.transmit(self.source, self.target, packet, self._on_packet)

    def _on_packet(self, packet: bytes) -> None:
        message = self.receiver.on_packet(self.world.now, packet)
        if message is not None:
            self.received.append(message)
            if self.releases:
                self.receiver.release(len(message))
        if feedback := self.receiver.feedback():
            self.world.transmit(self.target, self.source, feedback, self._on_feedback)

    def _on_feedback(self, packet: bytes) -> None:
        for number in self.sender.on_feedback(self.world.now, packet):
            assert number not in self.confirmed
            self.confirmed[number] = self.world.now


class World:
    def __init__(self, scenario: Scenario, seed: int = 0) -> None:
        self.network: Network[tuple[bytes, Deliver]] = Network(scenario, seed)
        self.chance, self.now = random.Random(seed), 0.0
        self.links: list[SimulatedLink] = []
        self.network.begin(0.0)
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def link(
        self,
        source: str = "a",
        target: str = "b",
        *,
        path: PathKind = DATAGRAMS,
        coded: bool = True,
    ) -> SimulatedLink:
        self.links.append(SimulatedLink(self, source, target, path, coded))
        return self.links[-1]

    def transmit(self, source: str, target: str, packet: bytes, deliver: Deliver) -> None:
        self.network.offer(self.now, source, target, len(packet) + HEADER_BYTES, (packet, deliver))

    def after(self, delay_s: float, call: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + delay_s, next(self._order), call))

    def run(
        self,
        seconds: float = math.inf,
        until: Callable[[], bool] = lambda: False,
        each: Callable[[], None] = lambda: None,
    ) -> None:
        end = self.now + seconds
        while self.now < end and not until():
            each()
            busy = [link for link in self.links if link.sender.messages]
            for link in busy:
                link.pump()
            times = [link.sender.deadline() for link in busy] + [at for at, *_ in self._timers[:1]]
            soonest = min(end, self.network.next_event_at(), *times)
            assert soonest < math.inf, "nothing more will happen"
            self.now = max(soonest, self.now + 1e-6)
            for item, arrived in self.network.advance(self.now):
                if arrived:
                    self.on_arrival(*item)
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()

    def on_arrival(self, packet: bytes, deliver: Deliver, delay_s: float = 0.0) -> None:
        self.after(delay_s, partial(deliver, packet))

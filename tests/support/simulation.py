"""The link's engine in virtual time, over the emulator's model."""

import math
import random

from hecopipe.emulator.network import Network
from hecopipe.harq.congestion import DATAGRAMS
from hecopipe.harq.outgoing import Priority
from hecopipe.harq.receiver import Receiver
from hecopipe.harq.sender import Sender

HEADER_BYTES = 56  # IP, UDP and the seal


class SimulatedLink:
    def __init__(self, world, source, target, *, path=DATAGRAMS, coded=True):
        self.world, self.source, self.target = world, source, target
        self.session = world.chance.getrandbits(64)
        self.sender, self.receiver = Sender(self.session, path, coded=coded), Receiver(self.session)
        self.received, self.confirmed = [], {}
        self.sent_bytes = 0
        self.releases = True

    def send(self, data, priority=Priority.ACTIVATION):
        return self.sender.submit(self.world.now, data, priority)

    def pump(self):
        for packet in self.sender.packets(self.world.now):
            self.sent_bytes += len(packet)
            self.world.transmit(self.source, self.target, packet, self._on_packet)

    def _on_packet(self, packet):
        message = self.receiver.on_packet(self.world.now, packet)
        if message is not None:
            self.received.append(message)
            if self.releases:
                self.receiver.release(len(message))
        if feedback := self.receiver.feedback():
            self.world.transmit(self.target, self.source, feedback, self._on_feedback)

    def _on_feedback(self, packet):
        for number in self.sender.on_feedback(self.world.now, packet):
            assert number not in self.confirmed
            self.confirmed[number] = self.world.now


class World:
    """Beyond the scenario, packets may be duplicated, held back and damaged, each by chance."""

    def __init__(self, scenario, seed=0, *, duplicate=0.0, reorder=0.0, corrupt=0.0):
        self.network, self.chance = Network(scenario, seed), random.Random(seed)
        self.now, self.links = 0.0, []
        self.network.begin(0.0)
        self._duplicate, self._reorder, self._corrupt = duplicate, reorder, corrupt
        self._held = []

    def link(self, source="a", target="b", **options):
        self.links.append(SimulatedLink(self, source, target, **options))
        return self.links[-1]

    def transmit(self, source, target, packet, deliver):
        self.network.offer(self.now, source, target, len(packet) + HEADER_BYTES, (packet, deliver))

    def run(self, seconds=math.inf, until=lambda: False, each=lambda: None):
        end = self.now + seconds
        while self.now < end and not until():
            each()
            for link in self.links:
                link.pump()
            times = [link.sender.deadline() for link in self.links] + [at for at, *_ in self._held]
            soonest = min(end, self.network.next_event_at(), *times)
            assert soonest < math.inf, "nothing more will happen"
            self.now = max(soonest, self.now + 1e-6)
            for item, arrived in self.network.advance(self.now):
                if arrived:
                    self._mistreat(*item)
            due = [each for each in self._held if each[0] <= self.now]
            self._held = [each for each in self._held if each[0] > self.now]
            for _, packet, deliver in due:
                deliver(packet)

    def settle(self, within_s=600):
        self.run(within_s, until=lambda: not any(link.sender.messages for link in self.links))
        assert not any(link.sender.messages for link in self.links), "messages are stuck"

    def _mistreat(self, packet, deliver):
        chance = self.chance
        if chance.random() < self._duplicate:
            self._held.append((self.now + chance.expovariate(5), packet, deliver))
        if chance.random() < self._corrupt:
            damaged = bytearray(packet)
            damaged[chance.randrange(len(packet))] ^= 1 << chance.randrange(8)
            packet = bytes(damaged[: chance.choice([len(packet), chance.randrange(len(packet))])])
        delay_s = chance.expovariate(30) if chance.random() < self._reorder else 0.0
        self._held.append((self.now + delay_s, packet, deliver))

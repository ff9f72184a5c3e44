"""A simulated network that is worse than any scenario."""

from hecopipe.bench import world


class World(world.World):
    """Packets may be duplicated, held back and damaged, each by chance."""

    def __init__(self, scenario, seed=0, *, duplicate=0.0, reorder=0.0, corrupt=0.0):
        super().__init__(scenario, seed)
        self._duplicate, self._reorder, self._corrupt = duplicate, reorder, corrupt

    def settle(self, within_s=600):
        self.run(within_s, until=lambda: not any(link.sender.messages for link in self.links))
        assert not any(link.sender.messages for link in self.links), "messages are stuck"

    def on_arrival(self, packet, deliver):
        chance = self.chance
        if chance.random() < self._duplicate:
            super().on_arrival(packet, deliver, chance.expovariate(5))
        if chance.random() < self._corrupt:
            damaged = bytearray(packet)
            damaged[chance.randrange(len(packet))] ^= 1 << chance.randrange(8)
            packet = bytes(damaged[: chance.choice([len(packet), chance.randrange(len(packet))])])
        delay_s = chance.expovariate(30) if chance.random() < self._reorder else 0.0
        super().on_arrival(packet, deliver, delay_s)

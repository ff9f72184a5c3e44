"""Congestion control and pacing, in virtual time."""

import math
from dataclasses import replace
from functools import partial

import pytest

from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.harq.outgoing import Priority
from support.simulation import World

STABLE = SCENARIOS["stable"]


def keep_busy(world, links, seconds):
    """Keep the links full for `seconds`, and return the Mbit/s that each delivers."""

    def top_up():
        for link in links:
            link.received.clear()
            if len(link.sender.messages) < 3:
                link.send(bytes(500_000), Priority.BULK)

    before = [link.sender.totals.delivered_bytes for link in links]
    world.run(seconds, each=top_up)
    after = [link.sender.totals.delivered_bytes for link in links]
    return [(b - a) * 8e-6 / seconds for a, b in zip(before, after, strict=True)]


@pytest.mark.parametrize("loss", [0, 0.05, 0.2])
def test_random_loss_is_not_taken_for_congestion(loss):
    world = World(replace(STABLE, loss=loss))
    assert keep_busy(world, [world.link()], 4)[0] > 0.8 * 20 * (1 - loss)
    assert world.network.bytes["dropped"] == 0


def test_the_window_follows_the_rate_down_and_up():
    world = World(replace(STABLE, rate=Rate([(2, 20), (4, 2), (9, 40)])))
    links = [world.link()]
    keep_busy(world, links, 4)
    dropped = world.network.bytes["dropped"]
    assert keep_busy(world, links, 2)[0] > 1.6
    assert world.network.bytes["dropped"] == dropped
    assert keep_busy(world, links, 1)[0] > 28


def test_links_share_one_channel_fairly_and_keep_their_queues_short():
    world = World(SCENARIOS["loss"])
    links = [world.link(f"a{i}", f"b{i}") for i in range(6)]
    speeds = keep_busy(world, links, 12)
    assert sum(speeds) > 0.85 * 19
    assert min(speeds) > 0.8 * max(speeds)
    assert all(link.sender.flight.rtt_s < 0.09 for link in links)


@pytest.mark.parametrize("length_s", [2, 8, 30])
def test_traffic_resumes_at_once_after_an_outage(length_s):
    world = World(replace(STABLE, outages=((1, length_s),)))
    link = world.link()
    keep_busy(world, [link], 1 + length_s)
    assert link.sender.flight.silent_s(world.now) > length_s - 0.1
    assert len(link.sender.flight._sent) < 200
    assert keep_busy(world, [link], 0.3)[0] > 5
    assert link.sender.flight.loss.share < 0.02


PIPELINE = [(0, 1), (1, 2), (2, 3), (3, 2), (2, 1), (1, 0)]


def slow(name):
    return replace(SCENARIOS[name], rate=SCENARIOS[name].rate.scaled(1 / 8))


def fill_with_tensors(world, links, seconds):
    """Keep tensors waiting on each link, and return the bytes delivered."""

    def top_up():
        for link in links:
            link.received.clear()
            while len(link.sender.messages) < 8:
                link.send(bytes(world.chance.randint(6_000, 20_000)))

    before = sum(link.sender.totals.delivered_bytes for link in links)
    world.run(seconds, each=top_up)
    return sum(link.sender.totals.delivered_bytes for link in links) - before


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("stable", 0.9),
        ("mobility", 0.9),
        ("loss", 0.85),
        ("mobility-loss", 0.84),
        ("obstruction", 0.84),
    ],
)
def test_six_links_fill_a_slow_channel_without_overflowing_its_queues(name, share):
    world = World(slow(name))
    links = [world.link(*ends) for ends in PIPELINE]
    fill_with_tensors(world, links, 2)
    dropped = world.network.bytes["dropped"]
    capacity = slow(name).rate.mean_mbit * 125_000 * 20
    assert fill_with_tensors(world, links, 20) > share * capacity
    # While the rate is zero, probes fill any queue.
    allowed = 0.02 if name == "obstruction" else 0.002
    assert world.network.bytes["dropped"] - dropped < allowed * capacity


def test_a_lone_tensor_on_a_slow_channel_takes_little_more_than_its_air_time():
    world, times = World(slow("stable")), []
    link = world.link()
    for _ in range(30):
        start = world.now
        link.send(bytes(20_000))
        world.run(until=lambda: link.received)
        times.append(world.now - start)
        link.received.clear()
        world.run(0.2)
    assert max(times) < 0.09  # 69 ms on the air, and 10 of delay
    assert world.network.bytes["dropped"] == link.sender.totals.repair_bytes == 0


def test_a_slow_link_is_quick_again_after_a_fade():
    rate = Rate([(2, 2.5), (3, 0.25), (2, 0), (9, 2.5)])
    world = World(replace(STABLE, rate=rate))
    links = [world.link()]
    fill_with_tensors(world, links, 7.3)
    assert fill_with_tensors(world, links, 1) > 0.8 * 312_500


def test_what_overflows_our_own_queue_is_not_taken_for_random_loss():
    world = World(replace(STABLE, rate=Rate([(2, 20), (9, 1)])))
    link = world.link()
    keep_busy(world, [link], 4)
    assert link.sender.flight.loss.share < 0.02


class Reno:
    """A bulk TCP flow, with cubic's back-off. It never resends, and `stop` ends it."""

    def __init__(self, world, source, target):
        self._world, self._ends = world, (source, target)
        self._window, self._threshold = 10, math.inf
        self._sent = self._acked = self._recovered = self.delivered_bytes = 0
        self._send()

    def stop(self):
        self._sent = math.inf

    def _send(self):
        while self._sent - self._acked < self._window:
            self._sent += 1
            self._world.transmit(*self._ends, bytes(1444), partial(self._arrive, self._sent))

    def _arrive(self, number, packet):
        self.delivered_bytes += len(packet)
        self._world.transmit(*reversed(self._ends), b"", partial(self._on_ack, number))

    def _on_ack(self, number, packet):
        if number > self._acked + 1 > self._recovered:
            self._window = self._threshold = 0.7 * self._window
            self._recovered = self._sent
        else:
            self._window += 1 if self._window < self._threshold else 1 / self._window
        self._acked = number
        self._send()


def test_a_link_holds_its_share_of_a_queue_that_tcp_fills_and_then_empties_it():
    world = World(STABLE)
    link = world.link()
    keep_busy(world, [link], 1)
    tcp = Reno(world, "a", "b")
    assert keep_busy(world, [link], 12)[0] > 0.3 * 20
    assert tcp.delivered_bytes * 8e-6 / 12 > 0.3 * 20
    assert link.sender.flight.congestion.min_rtt_s < 0.03
    tcp.stop()
    keep_busy(world, [link], 5)
    assert not link.sender.flight.congestion.is_competing
    assert link.sender.flight.rtt_s < 0.06

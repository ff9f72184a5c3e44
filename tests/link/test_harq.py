"""The hybrid ARQ sender and receiver, in virtual time."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hecopipe.core.errors import InputError
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS, Bursts
from hecopipe.harq import fec, packets
from hecopipe.harq.congestion import DATAGRAMS, STREAM
from hecopipe.harq.outgoing import Priority
from hecopipe.harq.packets import BLOCK_BYTES, CREDIT_BYTES, SYMBOL_BYTES, Data, Framer
from hecopipe.harq.receiver import Receiver
from hecopipe.harq.sender import Sender
from support.simulation import World

STABLE = SCENARIOS["stable"]
FAST = replace(STABLE, rate=Rate.constant(1000))
SIZES = st.sampled_from([0, 1, SYMBOL_BYTES, SYMBOL_BYTES + 1, BLOCK_BYTES, BLOCK_BYTES + 1])
MESSAGES = st.lists(
    st.tuples(SIZES | st.integers(0, 120_000), st.sampled_from(Priority), st.floats(0, 0.05)),
    min_size=1,
    max_size=8,
)
CHANCE = st.sampled_from([0, 0.05, 0.4])


@st.composite
def worlds(draw):
    scenario = replace(
        STABLE,
        rate=Rate.constant(draw(st.sampled_from([1, 20, 200]))),
        loss=draw(CHANCE),
        bursts=draw(st.sampled_from([None, Bursts(0.9, 30, 100)])),
        outages=draw(st.sampled_from([(), ((0.03, 3.0),)])),
    )
    faults = {name: draw(CHANCE) for name in ("duplicate", "reorder", "corrupt")}
    return World(scenario, draw(st.integers(0, 1000)), **faults)


def content(size, seed=0):
    return random.Random(f"{size} {seed}").randbytes(size)


def holds_nothing(link):
    sender, receiver = link.sender, link.receiver
    return not (
        sender.queued_bytes
        or sender._open
        or receiver._unfinished
        or receiver._messages
        or receiver._used_credit - receiver._released_credit
    )


@settings(max_examples=150)
@given(worlds(), MESSAGES, st.booleans(), st.data())
def test_each_message_arrives_once_and_intact(world, messages, coded, data):
    link, expected = world.link(coded=coded), {}
    for index, (size, priority, pause_s) in enumerate(messages):
        expected[link.send(content(size, index), priority)] = content(size, index)
        world.run(pause_s)
        event = data.draw(st.sampled_from(["none", "none", "cancel", DATAGRAMS, STREAM]))
        if event == "cancel" and link.sender.cancel(world.now, index):
            del expected[index]
        elif not isinstance(event, str):
            link.sender.use_path(event)
    world.settle()
    world.run(2)  # for the late duplicates
    assert sorted(link.received) == sorted(expected.values())
    assert link.confirmed.keys() == expected.keys()
    assert holds_nothing(link)


@settings(max_examples=40)
@given(worlds(), MESSAGES, st.floats(0, 0.3))
def test_after_a_restart_nothing_old_arrives_or_is_confirmed(world, messages, restart_at):
    """A restarted end has no session, so both begin a new one while old packets are in flight."""
    link = world.link()
    old = [content(size, index) for index, (size, _, _) in enumerate(messages)]
    for message in old:
        link.send(message)
    world.run(restart_at)
    assert all(message in old for message in link.received)
    assert all(old[number] in link.received for number in link.confirmed)

    link.sender, link.receiver = Sender(link.session + 1, DATAGRAMS), Receiver(link.session + 1)
    link.received, link.confirmed = [], {}
    new = [bytes(reversed(message)) for message in old]
    for message in new:
        link.send(message)
    world.settle()
    assert sorted(link.received) == sorted(new)
    assert holds_nothing(link)


@given(st.integers(0, BLOCK_BYTES), st.randoms(use_true_random=False))
def test_any_enough_symbols_give_the_block_back(size, chance):
    block, sources = content(size), packets.symbol_count(size)
    symbols = [block[i * SYMBOL_BYTES : (i + 1) * SYMBOL_BYTES] for i in range(sources)]
    symbols += fec.repair_symbols(block, chance.choice([1, 9, 128]))
    assert fec.repair_symbols(block, 1)[0] == symbols[sources]
    chosen = chance.sample(range(len(symbols)), sources)
    assert fec.recover({index: symbols[index] for index in chosen}, size) == block


def symbols_in(sent):
    data = [each for each in map(Framer(1).read_forward, sent) if isinstance(each, Data)]
    return [(each.symbol, -(-len(each.payload) // SYMBOL_BYTES)) for each in data]


def test_a_nack_is_answered_with_symbols_that_were_never_sent():
    sender, receiver = Sender(1, DATAGRAMS), Receiver(1)
    sender.submit(0, content(6 * SYMBOL_BYTES), Priority.BULK)
    first = sender.packets(0) + sender.packets(0.005)
    assert symbols_in(first) == [(index, 1) for index in range(6)]
    for index in (0, 2, 3, 5):
        assert receiver.on_packet(0.01, first[index]) is None
    nack = receiver.feedback()
    assert Framer(1).read_feedback(nack).nacks == {0: (2, 0b010010)}

    assert sender.on_feedback(0.02, nack) == []
    repair = sender.packets(0.02)
    assert symbols_in(repair) == [(6, 1), (7, 1)]
    assert [receiver.on_packet(0.03, each) for each in repair] == [None, content(6 * SYMBOL_BYTES)]
    assert sender.on_feedback(0.04, receiver.feedback()) == [0]


def test_on_a_stream_only_what_a_break_or_a_checksum_lost_is_made_up():
    sender, receiver = Sender(1, STREAM), Receiver(1)
    message = content(16 * SYMBOL_BYTES)
    sender.submit(0, message, Priority.GRADIENT)
    sent = sender.packets(0)
    assert symbols_in(sent) == [(0, 4), (4, 4), (8, 4), (12, 4)]
    for packet in (sent[0], sent[1].replace(message[5000:5008], b"damaged!"), sent[2]):
        receiver.on_packet(0.01, packet)

    sender.use_path(STREAM)
    (probe,) = sender.packets(0.02)
    receiver.on_packet(0.03, probe)
    sender.on_feedback(0.04, receiver.feedback())
    repair = sender.packets(0.04)
    assert symbols_in(repair) == [(index, 1) for index in range(16, 24)]
    assert [receiver.on_packet(0.05, packet) for packet in repair][-1] == message


@pytest.mark.parametrize(("loss", "low", "high"), [(0, 0, 0), (0.05, 0.1, 0.35), (0.2, 0.4, 0.9)])
def test_repair_is_sized_to_the_loss_and_spares_the_nack(loss, low, high):
    world = World(replace(STABLE, loss=loss))
    link, times = world.link(), []
    for _ in range(120):
        start = world.now
        link.send(bytes(20_000))
        world.run(until=lambda: link.received)
        times.append(world.now - start)
        link.received.clear()
        world.settle()
    assert link.sender.flight.loss.share == pytest.approx(loss, abs=0.03)
    assert low <= link.sender.totals.repair_bytes / (120 * 20_000) <= high
    assert sorted(times[20:])[94] < 0.035  # a NACK would add a round trip of 0.02


def test_urgent_messages_overtake():
    world = World(STABLE)
    link = world.link()
    link.send(b"b" * 500_000, Priority.BULK)
    world.run(0.05)
    for letter, priority in zip(b"agc", reversed(list(Priority)[:3]), strict=True):
        link.send(bytes([letter]) * 100_000, priority)
    world.settle()
    assert bytes(message[0] for message in link.received) == b"cgab"


def test_a_receiver_that_takes_nothing_is_not_flooded_and_bulk_leaves_room():
    world, megabyte = World(FAST), bytes(1 << 20)
    link = world.link(path=STREAM)
    link.releases = False
    for priority, expected in (
        (Priority.BULK, CREDIT_BYTES // 2),
        (Priority.GRADIENT, CREDIT_BYTES),
    ):
        for _ in range(20):
            link.send(megabyte, priority)
        world.run(3)
        assert sum(map(len, link.received)) == expected
    link.releases = True
    for message in link.received:
        link.receiver.release(len(message))
    world.settle()
    assert len(link.received) == 40


def test_a_cancelled_message_stops_being_sent():
    world = World(STABLE)
    link = world.link()
    started, queued, kept = (link.send(bytes(size)) for size in (5_000_000, 5_000_000, 10))
    world.run(0.1)
    assert link.sender.cancel(world.now, started)
    assert link.sender.cancel(world.now, queued)
    world.settle()
    assert link.received == [bytes(10)]
    assert link.sent_bytes < 500_000
    assert not link.sender.cancel(world.now, kept)
    assert holds_nothing(link)


def test_a_message_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("hecopipe.harq.sender.MAX_MESSAGE_BYTES", 100)
    with pytest.raises(InputError, match="over the link's limit"):
        Sender(1, STREAM).submit(0, bytes(101), Priority.BULK)


def test_a_link_that_has_delivered_all_is_not_silent_though_spare_packets_were_lost():
    world = World(replace(STABLE, loss=0.3))
    link = world.link()
    for _ in range(30):
        link.send(bytes(20_000))
        world.settle()
        world.run(5)
        assert link.sender.flight.silent_s(world.now) == 0


def test_a_full_channel_gets_fewer_spare_symbols():
    def repair_bytes(channel_is_full):
        world = World(SCENARIOS["loss"])
        link = world.link()
        link.sender.channel_is_full = channel_is_full
        for _ in range(50):
            link.send(bytes(20_000))
            world.settle()
        return link.sender.totals.repair_bytes

    assert 0 < repair_bytes(True) < 0.6 * repair_bytes(False)

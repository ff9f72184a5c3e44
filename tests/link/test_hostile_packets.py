"""Packets with a good checksum and a bad meaning, and datagrams from someone without the key."""

import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.harq.congestion import DATAGRAMS
from hecopipe.harq.outgoing import Priority
from hecopipe.harq.packets import MAX_PACKET_BYTES, SYMBOL_BYTES, Data, Feedback, Framer, Nack
from hecopipe.harq.packets import ProtocolError as Refused
from hecopipe.harq.receiver import Receiver
from hecopipe.harq.sender import Sender
from hecopipe.link.sealing import Seal

FRAMER = Framer(1)
GOOD = Data(
    sequence=1,
    block=0,
    message=0,
    message_bytes=5000,
    place=0,
    symbol=0,
    payload=bytes(SYMBOL_BYTES),
)


@pytest.mark.parametrize(
    "changes",
    [
        {"message_bytes": 2**31, "block": 1},
        {"place": 1, "block": 1},
        {"block": 2**31},
        {"symbol": 255},
        {"symbol": 4},
        {"symbol": 7, "payload": b"short"},
        {"payload": b""},
        {"message_bytes": 6000},
    ],
    ids=str,
)
def test_data_that_breaks_the_rules_never_reaches_the_decoder(changes):
    receiver = Receiver(1)
    receiver.on_packet(0, FRAMER.write_data(GOOD))
    with pytest.raises(Refused):
        receiver.on_packet(0, FRAMER.write_data(GOOD._replace(**changes)))


def test_a_sender_that_ignores_its_credit_is_refused():
    receiver = Receiver(1)
    with pytest.raises(Refused, match="credit"):
        for number in range(3):
            data = GOOD._replace(block=number, message=number, message_bytes=2**30)
            receiver.on_packet(
                0, FRAMER.write_data(data._replace(payload=bytes(32 * SYMBOL_BYTES)))
            )


small = st.integers(0, 12)
wide = small | st.integers(0, 2**32 - 1)
lacks = st.dictionaries(st.integers(-3, 0), st.builds(Nack, st.integers(0, 255), wide), max_size=3)


@given(st.lists(st.builds(Feedback, small, wide, wide, wide, wide, st.integers(0, 2), lacks)))
def test_no_feedback_upsets_the_sender(feedbacks):
    sender = Sender(1, DATAGRAMS)
    sender.submit(0, bytes(100_000), Priority.GRADIENT)
    with contextlib.suppress(Refused):
        for tick, feedback in enumerate(feedbacks):
            assert all(len(each) <= MAX_PACKET_BYTES for each in sender.packets(tick / 100))
            sender.on_feedback(tick / 100, FRAMER.write_feedback(feedback))


def seals(salt=b"salt"):
    return (Seal(bytes(32), salt, 7, is_sender=each) for each in (True, False))


def test_a_datagram_is_secret_and_fits_any_path():
    sender, receiver = seals()
    packet = os.urandom(MAX_PACKET_BYTES)
    datagram = sender.close(packet)
    assert len(datagram) == 1232
    assert packet[:16] not in datagram
    assert receiver.open(datagram) == packet


def test_changed_reflected_and_foreign_datagrams_are_dropped():
    (sender, receiver), (stranger, _) = seals(), seals(b"other")
    datagram = sender.close(b"gradient")
    for place in range(len(datagram)):
        changed = bytearray(datagram)
        changed[place] ^= 0x80
        assert receiver.open(bytes(changed)) is None
        assert receiver.open(datagram[:place]) is None
    assert sender.open(datagram) is None
    assert receiver.open(stranger.close(b"gradient")) is None
    assert receiver.open(datagram) == b"gradient"


@given(st.lists(st.integers(0, 2999)))
def test_a_datagram_is_taken_at_most_once_and_may_be_late(order):
    sender, receiver = seals()
    datagrams = [sender.close(b"x") for _ in range(max(order, default=0) + 1)]
    for place, index in enumerate(order):
        is_fresh = index not in order[:place] and max(order[: place + 1]) - index < 1024
        assert (receiver.open(datagrams[index]) is not None) == is_fresh

"""The wire format of DATA, PROBE and FEEDBACK packets, and the limits that both ends keep."""

from __future__ import annotations

import struct
import zlib
from typing import NamedTuple

from hecopipe.core.errors import PeerError

# With its headers and the UDP carrier's seal, a symbol fills IPv6's smallest MTU.
SYMBOL_BYTES = 1176
# Decoding inverts a matrix of this size: 5 microseconds a symbol at 32, and 20 at 64.
BLOCK_SYMBOLS = 32
BLOCK_BYTES = SYMBOL_BYTES * BLOCK_SYMBOLS
MAX_REPAIR_SYMBOLS = 128
MAX_MESSAGE_BYTES = (1 << 30) + (1 << 20)
# Unfinished blocks: as many as one feedback packet can list, and how far apart they may lie.
MAX_OPEN_BLOCKS = 128
MAX_BLOCK_SPAN = 512
# What the receiver holds of messages that its service has not released.
CREDIT_BYTES = 32 << 20

_DATA, _PROBE, _FEEDBACK = 1, 2, 3
_WANTS_FEEDBACK, _CANCELS = 0x10, 0x20
_DATA_HEADER = struct.Struct("<BQIIIHB")
_PROBE_LAYOUT = struct.Struct("<BQ")
_FEEDBACK_HEADER = struct.Struct("<BQIIIII")
_NACK = struct.Struct("<HBI")
_CHECKSUM = struct.Struct("<I")

DATA_OVERHEAD_BYTES = _DATA_HEADER.size + _CHECKSUM.size
MAX_PACKET_BYTES = SYMBOL_BYTES + DATA_OVERHEAD_BYTES
# Counters in feedback wrap; the sender uses only their differences.
WRAP = 1 << 32

Buffer = bytes | bytearray | memoryview


class DamagedPacketError(Exception):
    """A packet failed its checksum, being corrupt or another session's. Drop it and go on."""


class ProtocolError(PeerError):
    """An intact packet that no correct peer sends."""


class Data(NamedTuple):
    sequence: int
    block: int  # counts the session's blocks, in the order in which they were first sent
    message: int
    message_bytes: int
    place: int  # of the block in its message
    symbol: int  # the first in `payload`; source symbols may come several to a packet
    payload: Buffer
    wants_feedback: bool = False
    cancels: bool = False  # this block holds nothing, and cancels its message


class Probe(NamedTuple):
    sequence: int


class Nack(NamedTuple):
    count: int  # type: ignore[assignment]  # symbols still needed
    sources: int  # bit i: source symbol i has not arrived


NOTHING_ARRIVED = Nack(BLOCK_SYMBOLS, (1 << BLOCK_SYMBOLS) - 1)


class Feedback(NamedTuple):
    highest_sequence: int
    received_packets: int
    received_bytes: int
    clock_us: int  # the receiver's, when the highest packet arrived
    released_credit: int
    horizon: int  # blocks below it are complete, unless they are in `nacks`
    nacks: dict[int, Nack]


def block_count(message_bytes: int) -> int:
    return max(1, -(-message_bytes // BLOCK_BYTES))


def symbol_count(block_bytes: int) -> int:
    return max(1, -(-block_bytes // SYMBOL_BYTES))


def credit_for(message_bytes: int) -> int:
    """Return a message's flow-control cost in bytes, capped so that any size can start."""
    return min(max(message_bytes, 256), CREDIT_BYTES // 2)


class Framer:
    """Encodes and decodes packets. The session seeds the checksum, so other sessions' fail."""

    def __init__(self, session: int) -> None:
        self._seed = session % WRAP

    def write_data(self, data: tuple[int, int, int, int, int, int, Buffer, bool, bool]) -> bytes:
        """Encode a `Data`, or a plain tuple of its fields, which costs much less to make."""
        sequence, block, message, size, place, symbol, payload, wants_feedback, cancels = data
        kind = _DATA | _WANTS_FEEDBACK * wants_feedback | _CANCELS * cancels
        body = _DATA_HEADER.pack(kind, sequence, block, message, size, place, symbol) + payload
        return body + _CHECKSUM.pack(zlib.crc32(body, self._seed))

    def write_probe(self, probe: Probe) -> bytes:
        return self._checked(_PROBE_LAYOUT.pack(_PROBE, probe.sequence))

    def write_feedback(self, feedback: Feedback) -> bytes:
        counters = (each % WRAP for each in feedback[1:5])
        header = _FEEDBACK_HEADER.pack(_FEEDBACK, feedback[0], *counters, feedback.horizon)
        nacks = (_NACK.pack(feedback.horizon - n, *nack) for n, nack in feedback.nacks.items())
        return self._checked(b"".join((header, *nacks)))

    def read_forward(self, packet: bytes) -> Data | Probe:
        body = self._verified(packet)
        kind = body[0]
        if kind & 0x0F == _DATA and len(body) >= _DATA_HEADER.size:
            _, sequence, block, message, size, place, symbol = _DATA_HEADER.unpack_from(body)
            wants, cancels = bool(kind & _WANTS_FEEDBACK), bool(kind & _CANCELS)
            payload = body[_DATA_HEADER.size :]
            return Data(sequence, block, message, size, place, symbol, payload, wants, cancels)
        if kind == _PROBE and len(body) == _PROBE_LAYOUT.size:
            return Probe(_PROBE_LAYOUT.unpack(body)[1])
        raise ProtocolError("a packet that is neither data nor a probe")

    def read_feedback(self, packet: bytes) -> Feedback:
        body = self._verified(packet)
        listed = len(body) - _FEEDBACK_HEADER.size
        if body[0] != _FEEDBACK or listed < 0 or listed % _NACK.size:
            raise ProtocolError("a packet that is not feedback")
        _, highest, packets, size, clock_us, credit, horizon = _FEEDBACK_HEADER.unpack_from(body)
        entries = _NACK.iter_unpack(body[_FEEDBACK_HEADER.size :])
        nacks = {horizon - back: Nack(count, sources) for back, count, sources in entries}
        return Feedback(highest, packets, size, clock_us, credit, horizon, nacks)

    def _checked(self, body: bytes) -> bytes:
        return body + _CHECKSUM.pack(zlib.crc32(body, self._seed))

    def _verified(self, packet: bytes) -> bytes:
        body = packet[: -_CHECKSUM.size]
        if not body or packet[-_CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(body, self._seed)):
            raise DamagedPacketError
        return body

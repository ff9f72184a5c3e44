"""The receiving half of a link. It has no timers: it only answers."""

from __future__ import annotations

from dataclasses import dataclass, field

from hecopipe.harq import fec
from hecopipe.harq.packets import (
    BLOCK_BYTES,
    CREDIT_BYTES,
    MAX_BLOCK_SPAN,
    MAX_MESSAGE_BYTES,
    MAX_OPEN_BLOCKS,
    MAX_REPAIR_SYMBOLS,
    NOTHING_ARRIVED,
    SYMBOL_BYTES,
    Buffer,
    DamagedPacketError,
    Data,
    Feedback,
    Framer,
    Nack,
    ProtocolError,
    block_count,
    credit_for,
    symbol_count,
)


class _Block:
    def __init__(self, first: Data) -> None:
        if first.message_bytes > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message of {first.message_bytes:,} bytes is over the limit")
        if first.place >= block_count(first.message_bytes):
            raise ProtocolError("a block beyond the end of its message")
        self._identity = first[2:5]
        rest = 0 if first.cancels else first.message_bytes - first.place * BLOCK_BYTES
        self._size = min(rest, BLOCK_BYTES)
        self._sources = symbol_count(self._size)
        self._symbols: dict[int, Buffer] = {}
        self._arrived = 0  # bit i: symbol i

    @property
    def nack(self) -> Nack:
        return Nack(self._sources - len(self._symbols), ~self._arrived & (1 << self._sources) - 1)

    def add(self, data: Data) -> Buffer | None:
        """Store a packet's symbols, and return the block's bytes once there are enough."""
        index, payload = data.symbol, data.payload
        if data[2:5] != self._identity or not self._fits(index, len(payload)):
            raise ProtocolError("a symbol that does not fit its block")
        if index == 0 and len(payload) == self._size:
            return payload
        if len(payload) <= SYMBOL_BYTES:
            self._symbols[index] = payload
            self._arrived |= 1 << index
        else:
            for number, start in enumerate(range(0, len(payload), SYMBOL_BYTES), index):
                self._symbols[number] = payload[start : start + SYMBOL_BYTES]
                self._arrived |= 1 << number
        if len(self._symbols) < self._sources:
            return None
        return fec.recover(self._symbols, self._size)

    def _fits(self, index: int, size: int) -> bool:
        if index >= self._sources:
            is_known = index < self._sources + MAX_REPAIR_SYMBOLS
            return is_known and size == min(self._size, SYMBOL_BYTES)
        rest = self._size - index * SYMBOL_BYTES
        return size == rest or (0 < size < rest and size % SYMBOL_BYTES == 0)


@dataclass
class _Message:
    """A partial message. It grows as blocks arrive, so an announced size costs no memory."""

    size: int
    data: bytearray = field(default_factory=bytearray)
    next_place: int = 0
    early: dict[int, Buffer] = field(default_factory=dict)


class Receiver:
    """Reassembles messages. Call `release` for each one consumed, to return its credit."""

    def __init__(self, session: int) -> None:
        self._framer = Framer(session)
        self._unfinished: dict[int, _Block | None] = {}  # None: nothing of it has arrived
        self._horizon = 0
        self._messages: dict[int, _Message] = {}
        self._early_blocks = 0
        self.held_bytes = 0  # of the messages that have begun and are not released, in full
        self._used_credit = self._released_credit = 0
        self._highest_sequence = self._packets = self._bytes = 0
        self._highest_at = 0.0
        self._owes_feedback = False

    def on_packet(self, now: float, packet: bytes) -> bytearray | None:
        """Return the message that this packet completes, if any."""
        try:
            data = self._framer.read_forward(packet)
        except DamagedPacketError:
            return None
        self._packets += 1
        self._bytes += len(packet)
        if data.sequence > self._highest_sequence:
            self._highest_sequence, self._highest_at = data.sequence, now
        if not isinstance(data, Data):
            self._owes_feedback = True
            return None
        self._owes_feedback |= data.wants_feedback
        if data.block >= self._horizon:
            self._extend_horizon(data.block + 1)
        if data.block not in self._unfinished:
            return None
        block = self._unfinished[data.block]
        if block is None:
            block = self._unfinished[data.block] = _Block(data)
        content = block.add(data)
        if content is None:
            return None
        del self._unfinished[data.block]
        return self._assemble(data, content)

    def feedback(self) -> bytes | None:
        """Return a feedback packet if the sender asked for one. Call this after each batch."""
        if not self._owes_feedback:
            return None
        self._owes_feedback = False
        nacks = {n: b.nack if b else NOTHING_ARRIVED for n, b in self._unfinished.items()}
        counters = self._packets, self._bytes, int(self._highest_at * 1e6), self._released_credit
        feedback = Feedback(self._highest_sequence, *counters, self._horizon, nacks)
        return self._framer.write_feedback(feedback)

    def release(self, message_bytes: int) -> None:
        self._released_credit += credit_for(message_bytes)
        self.held_bytes -= message_bytes

    def _extend_horizon(self, horizon: int) -> None:
        oldest = next(iter(self._unfinished), self._horizon)
        count = len(self._unfinished) + horizon - self._horizon
        if count > MAX_OPEN_BLOCKS or horizon - oldest > MAX_BLOCK_SPAN:
            raise ProtocolError("more unfinished blocks than the limit")
        self._unfinished.update(dict.fromkeys(range(self._horizon, horizon)))
        self._horizon = horizon

    def _assemble(self, data: Data, content: Buffer) -> bytearray | None:
        message = self._messages.get(data.message) or self._begin(data)
        if data.cancels:
            self._early_blocks -= len(self._messages.pop(data.message).early)
            self.release(message.size)
            return None
        is_repeat = data.place < message.next_place or data.place in message.early
        if is_repeat or data.message_bytes != message.size or self._early_blocks >= MAX_BLOCK_SPAN:
            raise ProtocolError("a block that does not fit its message")
        message.early[data.place] = content
        self._early_blocks += 1
        while message.next_place in message.early:
            message.data += message.early.pop(message.next_place)
            message.next_place += 1
            self._early_blocks -= 1
        if message.next_place < block_count(message.size):
            return None
        return self._messages.pop(data.message).data

    def _begin(self, data: Data) -> _Message:
        credit = credit_for(data.message_bytes)
        if self._used_credit + credit - self._released_credit > CREDIT_BYTES:
            raise ProtocolError("more data than the receiver gave credit for")
        self._used_credit += credit
        self.held_bytes += data.message_bytes
        message = self._messages[data.message] = _Message(data.message_bytes)
        return message

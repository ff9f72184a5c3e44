"""The sending half of a link."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from hecopipe.core.errors import InputError
from hecopipe.harq.congestion import PathKind
from hecopipe.harq.flight import SentPackets
from hecopipe.harq.outgoing import Block, Message, Priority
from hecopipe.harq.packets import (
    BLOCK_BYTES,
    CREDIT_BYTES,
    MAX_BLOCK_SPAN,
    MAX_MESSAGE_BYTES,
    MAX_OPEN_BLOCKS,
    MAX_PACKET_BYTES,
    NOTHING_ARRIVED,
    SYMBOL_BYTES,
    WRAP,
    Buffer,
    DamagedPacketError,
    Framer,
    Probe,
    ProtocolError,
    credit_for,
)
from hecopipe.harq.redundancy import OFTEN, RARELY, extra_symbols

_FEEDBACKS_PER_WINDOW = 3
_MIN_BYTES_PER_FEEDBACK = 4 * MAX_PACKET_BYTES
_SPARSE_BYTES_PER_FEEDBACK = 8 * SYMBOL_BYTES
_SPARE_SHARE, _RARE_LOSS = 0.8, 0.01
_STREAM_WRITE_S = 0.025
_MIN_STREAM_WRITE_BYTES, _MAX_STREAM_WRITE_BYTES = 4 * SYMBOL_BYTES, 1 << 20
_STREAM_WRITES_PER_FEEDBACK = 3


@dataclass
class Totals:
    delivered_bytes: int = 0
    repair_bytes: int = 0
    finished_wait_s: float = 0.0
    finished_byte_s: float = 0.0


class Sender:
    """Sends messages. Call `packets` after `submit` and `on_feedback`, and at `deadline`.

    Without `coded`, there are no repair symbols and lost ones are sent again: plain ARQ.
    """

    def __init__(self, session: int, path: PathKind, *, coded: bool = True) -> None:
        self.flight, self.totals = SentPackets(path), Totals()
        self.messages: dict[int, Message] = {}  # all that are not finished, oldest first
        self.queued_bytes = 0
        self.channel_is_full = False  # other links are busy too, and repair would delay them
        self._framer, self._coded = Framer(session), coded
        self._waiting: list[deque[Message]] = [deque() for _ in Priority]
        self._ready: list[dict[int, Block]] = [{} for _ in Priority]  # with symbols to send
        self._open: dict[int, Block] = {}
        self._next_message = self._next_block = 0
        self._unopened_bytes = 0
        self._used_credit = self._released_credit = 0
        self._bytes_since_request = self._last_request = 0
        self._must_probe = False

    @property
    def stream_write_bytes(self) -> int:
        """The bytes per write on a stream: each write costs CPU time, and a break loses it all."""
        size = self.flight.congestion.rate * _STREAM_WRITE_S
        return int(min(max(size, _MIN_STREAM_WRITE_BYTES), _MAX_STREAM_WRITE_BYTES))

    def submit(self, now: float, data: Buffer, priority: Priority) -> int:
        """Queue a message without copying `data`, and return its number."""
        if len(data) > MAX_MESSAGE_BYTES:
            raise InputError(f"a message of {len(data):,} bytes is over the link's limit of 1 GiB")
        message = Message(self._next_message, memoryview(data), priority, now)
        self._next_message += 1
        self.messages[message.number] = message
        self._waiting[priority].append(message)
        self.queued_bytes += len(data)
        self._unopened_bytes += len(data)
        return message.number

    def cancel(self, now: float, number: int) -> bool:
        """Withdraw a message. Return True if it will never be delivered, False if too late."""
        message = self.messages.get(number)
        if message is None or message.cancelled or message.is_all_opened:
            return message is not None and message.cancelled
        message.cancelled = True
        self._unopened_bytes -= message.unopened_bytes
        if not message.opened_blocks:
            self._waiting[message.priority].remove(message)
            self._finish(now, message)
            if not self.messages:
                self.flight.on_idle()
        return True

    def use_path(self, path: PathKind) -> None:
        """Switch to another carrier, and probe so that only what was lost is sent again."""
        self.flight.use_path(path)
        self._must_probe = bool(self.messages)

    def packets(self, now: float) -> list[bytes]:
        flight = self.flight
        paced = flight.congestion.kind.loses_packets
        room = self._room_bytes()
        allowance = min(room, flight.burst_bytes(now)) if paced else room
        packets, size = [], 0
        block = self._next_block_to_send() if allowance > 0 else None
        max_symbols = 1 if paced else self.stream_write_bytes // SYMBOL_BYTES
        every = self._bytes_per_feedback()
        while block is not None:
            sequence = flight.next_sequence
            symbol, payload = block.take(sequence, max_symbols)
            sent, message = block, block.message
            if symbol >= block.sources:
                self.totals.repair_bytes += len(payload)
            if not block.unsent:
                del self._ready[message.priority][block.number]
                block = self._next_block_to_send()
            size += len(payload)
            self._bytes_since_request += len(payload)
            wants_feedback = (
                block is None
                or self._bytes_since_request >= every
                or (size >= room and not self._relies_on_last_request())
                or flight.wants_feedback
            )
            if wants_feedback:
                self._bytes_since_request, self._last_request = 0, sequence
            number, total = message.number % WRAP, len(message.data)
            packet = self._framer.write_data(
                (sequence, sent.number, number, total, sent.place, symbol,
                 payload, wants_feedback, sent.cancels)
            )  # fmt: skip
            packets.append(packet)
            flight.on_sent(now, len(packet))
            if size >= allowance:
                break
        if packets and paced:
            flight.on_burst(now, size)
        if block is None and allowance > 0:
            flight.on_app_limited(now)
        if self._must_probe or (self.messages and now >= flight.probe_at()):
            self._must_probe = False
            packets.append(self._framer.write_probe(Probe(flight.next_sequence)))
            flight.on_probe(now, len(packets[-1]))
        return packets

    def deadline(self) -> float:
        """Return when to call `packets` again if nothing else happens; infinity when idle."""
        if not self.messages:
            return math.inf
        can_send = self._room_bytes() > 0 and self._next_block_to_send() is not None
        return min(self.flight.probe_at(), self.flight.next_burst_at if can_send else math.inf)

    def on_feedback(self, now: float, packet: bytes) -> list[int]:
        """Process a feedback packet, and return the numbers of the messages now delivered."""
        try:
            feedback = self._framer.read_feedback(packet)
        except DamagedPacketError:
            return []
        flight = self.flight
        if feedback.highest_sequence >= flight.next_sequence or feedback.horizon > self._next_block:
            raise ProtocolError("feedback on packets that were never sent")
        if feedback.highest_sequence <= flight.largest_acked:
            return []
        flight.on_feedback(now, feedback)
        self._released_credit = feedback.released_credit
        delivered = []
        for block in list(self._open.values()):
            nack = feedback.nacks.get(block.number)
            if nack is None and block.number < feedback.horizon:
                if self._on_block_acked(now, block):
                    delivered.append(block.message.number)
                continue
            nack = nack or NOTHING_ARRIVED
            shortfall = block.shortfall(nack, flight.largest_acked)
            if shortfall <= 0:
                continue
            if self._coded:
                block.queue_new(shortfall + self._extra_symbols(block, shortfall))
            else:
                block.queue_missing_sources(nack)
            if block.unsent:
                self._ready[block.message.priority][block.number] = block
        if not self.messages:
            flight.on_idle()
        return delivered

    def _room_bytes(self) -> int:
        """Return the window's room. One that has shrunk still lets out a request for feedback."""
        room = self.flight.room_bytes
        if room > 0 or not self.flight.congestion.kind.loses_packets:
            return room
        return int(
            self._bytes_since_request > 0 and self._last_request <= self.flight.largest_acked
        )

    def _can_spare_feedback(self) -> bool:
        """Whether most of the window waits in queues, as on a slow channel, and little is lost.

        Rarer feedback then saves air time, and leaves the channel no idle time.
        """
        congestion = self.flight.congestion
        is_slow = congestion.spare_bytes > _SPARE_SHARE * congestion.window_bytes
        return is_slow and congestion.kind.loses_packets and self.flight.loss.share < _RARE_LOSS

    def _relies_on_last_request(self) -> bool:
        return self._last_request > self.flight.largest_acked and self._can_spare_feedback()

    def _next_block_to_send(self) -> Block | None:
        """Return a block of the highest priority, and within it repair before new data."""
        for ready, waiting in zip(self._ready, self._waiting, strict=True):
            if ready:
                return ready[min(ready)]
            if waiting and self._may_open(waiting[0]):
                return self._open_block(waiting)
        return None

    def _may_open(self, message: Message) -> bool:
        oldest = next(iter(self._open), self._next_block)
        if len(self._open) >= MAX_OPEN_BLOCKS or self._next_block - oldest >= MAX_BLOCK_SPAN:
            return False
        if message.cancelled:
            # Only after all its blocks, so that none of them can bring the message back.
            return not message.unacked_blocks
        if message.opened_blocks:
            return True
        held = (self._used_credit - self._released_credit) % WRAP
        limit = CREDIT_BYTES // 2 if message.priority is Priority.BULK else CREDIT_BYTES
        return held + credit_for(len(message.data)) <= limit

    def _open_block(self, waiting: deque[Message]) -> Block:
        message = waiting[0]
        place = message.opened_blocks
        if not place:
            self._used_credit += credit_for(len(message.data))
        if message.cancelled:
            message.is_voided = True
            block = Block(self._next_block, message, 0, memoryview(b""), cancels=True)
        else:
            message.opened_blocks += 1
            data = message.data[place * BLOCK_BYTES : (place + 1) * BLOCK_BYTES]
            block = Block(self._next_block, message, place, data)
            self._unopened_bytes -= len(data)
        block.queue_new(self._extra_symbols(block, block.sources))
        message.unacked_blocks += 1
        if message.is_all_opened:
            waiting.popleft()
        self._next_block += 1
        self._open[block.number] = self._ready[message.priority][block.number] = block
        return block

    def _extra_symbols(self, block: Block, needed: int) -> int:
        congestion = self.flight.congestion
        if not (self._coded and congestion.kind.loses_packets):
            return 0
        is_last = self._unopened_bytes < congestion.window_bytes
        failures = None
        if block.message.priority is not Priority.BULK and (is_last or block.sources == 1):
            failures = OFTEN if self.channel_is_full and block.sources > 1 else RARELY
        return extra_symbols(needed, self.flight.loss.share, failures)

    def _bytes_per_feedback(self) -> float:
        # Request and answer can both be lost, and a few in a row would leave the window shut.
        congestion, answered = self.flight.congestion, (1 - self.flight.loss.share) ** 2
        every = congestion.window_bytes * answered**2 / _FEEDBACKS_PER_WINDOW
        if not congestion.kind.loses_packets:
            # A stream's window may take seconds to cross, and silence would be taken for a break.
            every = min(every, _STREAM_WRITES_PER_FEEDBACK * self.stream_write_bytes)
        elif self._can_spare_feedback():
            spare_bytes = congestion.spare_bytes - MAX_PACKET_BYTES
            every = max(every, min(spare_bytes, _SPARSE_BYTES_PER_FEEDBACK))
        return max(every, _MIN_BYTES_PER_FEEDBACK)

    def _on_block_acked(self, now: float, block: Block) -> bool:
        """Close an acknowledged block, and return whether that delivered its message."""
        message = block.message
        del self._open[block.number]
        self._ready[message.priority].pop(block.number, None)
        self.totals.delivered_bytes += len(block.data)
        message.unacked_blocks -= 1
        if message.unacked_blocks or not message.is_all_opened:
            return False
        self._finish(now, message)
        return not message.cancelled

    def _finish(self, now: float, message: Message) -> None:
        del self.messages[message.number]
        self.queued_bytes -= len(message.data)
        self.totals.finished_wait_s += now - message.submitted_at
        self.totals.finished_byte_s += (now - message.submitted_at) * len(message.data)

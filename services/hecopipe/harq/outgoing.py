"""The sender's messages and blocks: their priority, and which symbols are still to be sent."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum

from hecopipe.harq import fec
from hecopipe.harq.packets import (
    BLOCK_BYTES,
    MAX_REPAIR_SYMBOLS,
    SYMBOL_BYTES,
    Buffer,
    Nack,
    block_count,
    symbol_count,
)


class Priority(IntEnum):
    CONTROL = 0
    GRADIENT = 1
    ACTIVATION = 2
    BULK = 3


@dataclass
class Message:
    number: int
    data: memoryview
    priority: Priority
    submitted_at: float
    opened_blocks: int = 0
    unacked_blocks: int = 0
    cancelled: bool = False
    is_voided: bool = False  # the block that cancels it has been opened

    @property
    def is_all_opened(self) -> bool:
        return self.is_voided or self.opened_blocks == block_count(len(self.data))

    @property
    def unopened_bytes(self) -> int:
        return max(0, len(self.data) - self.opened_blocks * BLOCK_BYTES)


@dataclass
class Block:
    number: int
    message: Message
    place: int
    data: memoryview
    cancels: bool = False
    unsent: deque[int] = field(default_factory=deque)
    _in_flight: deque[tuple[int, range]] = field(default_factory=deque)  # by packet sequence
    _repairs: list[bytes] = field(default_factory=list)
    _next_symbol: int = 0

    def __post_init__(self) -> None:
        self.sources = symbol_count(len(self.data))
        self.queue_new(self.sources)

    def queue_new(self, count: int) -> None:
        """Queue `count` symbols that were never sent, starting over if they run out."""
        total = self.sources + MAX_REPAIR_SYMBOLS
        self.unsent.extend((self._next_symbol + i) % total for i in range(count))
        self._next_symbol = (self._next_symbol + count) % total

    def queue_missing_sources(self, nack: Nack) -> None:
        coming = {*self.unsent, *(index for _, run in self._in_flight for index in run)}
        missing = (index for index in range(self.sources) if nack.sources >> index & 1)
        self.unsent.extend(index for index in missing if index not in coming)

    def shortfall(self, nack: Nack, largest_acked: int) -> int:
        """Return how many symbols the receiver will lack even if all those under way arrive."""
        while self._in_flight and self._in_flight[0][0] <= largest_acked:
            self._in_flight.popleft()
        coming = len(self.unsent) + sum(len(run) for _, run in self._in_flight)
        return min(nack.count, self.sources) - coming

    def take(self, sequence: int, max_symbols: int) -> tuple[int, Buffer]:
        """Return the first symbol's index and the payload for the packet numbered `sequence`."""
        unsent = self.unsent
        first = unsent.popleft()
        end = first + 1
        while end - first < max_symbols and end < self.sources and unsent and unsent[0] == end:
            end = unsent.popleft() + 1
        self._in_flight.append((sequence, range(first, end)))
        if first < self.sources:
            return first, self.data[first * SYMBOL_BYTES : end * SYMBOL_BYTES]
        if first - self.sources >= len(self._repairs):
            last = max(unsent, default=first)
            self._repairs = fec.repair_symbols(self.data, max(first, last) - self.sources + 1)
        return first, self._repairs[first - self.sources]

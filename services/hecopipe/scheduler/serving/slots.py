"""Sharing the stages' KV cache among requests, and keeping finished chats' prefixes in the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from hecopipe.core.tasks import Notifier
from hecopipe.pipeline.decoding import MAX_IDLE_SEQUENCES


@dataclass(eq=False)
class Slot:
    """The scheduler's record of one sequence's cache on the stages."""

    sequence: int
    adapter: int
    tokens: list[int] = field(default_factory=list)
    sent: int = 0  # how many requests the stages have been sent for it
    reserved: int = 0  # in tokens


class SlotPool:
    def __init__(
        self, limit: int, ids: Iterator[int], free: Callable[[int], None], *, can_crop: bool
    ) -> None:
        """`free` drops a sequence on the stages. A cache that cannot be cropped can only grow."""
        self._limit, self._ids, self._free, self._can_crop = limit, ids, free, can_crop
        self._idle: list[Slot] = []  # least recently used first
        self._turn, self._released = asyncio.Lock(), Notifier()
        self._reserved = self.active = 0

    async def take(self, tokens: Sequence[int], adapter: int, room: int) -> Slot:
        """Wait in line for room, and return a slot with as much of `tokens` cached as possible."""
        async with self._turn:
            await self._released.wait_for(lambda: self._reserved + room <= self._limit)
        shared = {
            each: self._reusable(each, tokens) for each in self._idle if each.adapter == adapter
        }
        if any(shared.values()):
            self._idle.remove(slot := max(shared, key=shared.__getitem__))
            del slot.tokens[shared[slot] :]
        else:
            slot = Slot(next(self._ids), adapter)
        self.active += 1
        self.grow(slot, room)
        return slot

    def grow(self, slot: Slot, room: int) -> bool:
        """Reserve `room` tokens in all for a slot, or return False if running requests have it."""
        if self._reserved + room - slot.reserved > self._limit:
            return False
        self._reserved, slot.reserved = self._reserved + room - slot.reserved, room
        self._evict()
        return True

    def release(self, slot: Slot, *, keep: bool) -> None:
        self._reserved, slot.reserved, self.active = (
            self._reserved - slot.reserved,
            0,
            self.active - 1,
        )
        if keep and slot.tokens:
            self._idle.append(slot)
            self._evict()
        else:
            self._free(slot.sequence)
        self._released.notify()

    def _reusable(self, slot: Slot, tokens: Sequence[int]) -> int:
        """Count the cached tokens that a prompt can use. Its last one must run, for the logits."""
        pairs = zip(slot.tokens, tokens[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        # A shared system prompt is no reason to give up another chat's long history.
        return shared if shared >= len(slot.tokens) / (2 if self._can_crop else 1) else 0

    def _evict(self) -> None:
        while self._idle and (
            len(self._idle) > MAX_IDLE_SEQUENCES
            or self._reserved + sum(len(each.tokens) for each in self._idle) > self._limit
        ):
            self._free(self._idle.pop(0).sequence)

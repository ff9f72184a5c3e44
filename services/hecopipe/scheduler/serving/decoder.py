"""Generating one request's tokens on the stages."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from hecopipe.pipeline.decoding import Answer, Decode
from hecopipe.scheduler.serving.deployment import Deployment, Interrupted, checked
from hecopipe.scheduler.serving.slots import Slot
from hecopipe.scheduler.serving.speculation import PromptLookup

if TYPE_CHECKING:
    from hecopipe.inference.text_processor import Generation
    from hecopipe.scheduler.serving.served import Variant

Emit = Callable[[int, str], Awaitable[None]]  # gets a token, and the text that it adds

# A prompt goes in parts, which the stages work on at once, and between which others get a turn.
_CHUNK_TOKENS, _MAX_CHUNK_TOKENS = 32, 128
_ROOM_AHEAD_TOKENS = 128


class SequenceDecoder:
    def __init__(
        self, deployment: Deployment, text: Generation, variant: Variant, emit: Emit
    ) -> None:
        self._deployment, self._slots, self._served = (
            deployment,
            deployment.slots,
            deployment.served,
        )
        self._text, self._variant, self._emit, self._lookup = text, variant, emit, PromptLookup()

    async def run(self) -> None:
        """Generate until the text ends or its cache has no room to grow. Raise `Interrupted` if
        the stages lose the cache. In either case the next call goes on where this one stopped."""
        text, slots, is_whole = self._text, self._slots, False
        slot = await slots.take(text.tokens, self._variant.number, self._room)
        if len(text.tokens) == text.sampling.prompt_tokens:
            text.cached_tokens = len(slot.tokens)
        try:
            while not text.finish and (
                len(text.tokens) < slot.reserved or slots.grow(slot, self._room)
            ):
                for token in await self._next_tokens(slot):
                    if not text.finish:
                        await self._emit(token, text.add(token))
            is_whole = True
        finally:
            slots.release(slot, keep=is_whole)

    @property
    def _room(self) -> int:
        return min(len(self._text.tokens) + _ROOM_AHEAD_TOKENS, self._text.most_tokens)

    async def _next_tokens(self, slot: Slot) -> list[int]:
        """Run the tokens that are not cached yet, and return one or more that follow them."""
        tokens, stages = self._text.tokens, self._deployment.stages
        under_way: deque[asyncio.Future[Answer]] = deque()
        try:
            while (end := self._chunk_end(len(slot.tokens))) < len(tokens):
                under_way.append(self._send(slot, end, None, follows=bool(under_way)))
                while len(under_way) > (stages if self._slots.active == 1 else stages // 2):
                    checked(await under_way.popleft())
            # With many requests the stages have no idle time for a draft to fill.
            may_draft = self._served.can_batch and self._slots.active <= math.ceil(stages / 2)
            draft = self._lookup.draft(tokens, slot.reserved - end - 1) if may_draft else []
            under_way.append(self._send(slot, end, draft, follows=bool(under_way)))
            while under_way:
                answer = checked(await under_way.popleft())
        finally:
            for each in under_way:
                each.cancel()
        self._lookup.on_checked(len(draft), answer.accepted)
        slot.tokens += draft[: answer.accepted]
        return [*draft[: answer.accepted], answer.token]

    def _chunk_end(self, start: int) -> int:
        length = len(self._text.tokens)
        if not self._served.is_cached:
            return length
        share = length // (2 * self._deployment.stages) if self._slots.active == 1 else 0
        return min(start + min(max(share, _CHUNK_TOKENS), _MAX_CHUNK_TOKENS), length)

    def _send(
        self, slot: Slot, end: int, draft: Sequence[int] | None, *, follows: bool
    ) -> asyncio.Future[Answer]:
        """Send the tokens up to `end`. With a `draft`, which may be empty, ask for the next one."""
        deployment, served, start = self._deployment, self._served, len(slot.tokens)
        if not deployment.has(self._variant):
            raise Interrupted
        new = self._text.tokens[start:end]
        # Larger batches would travel as one, and leave all other stages idle.
        max_batch = math.ceil(self._slots.active / deployment.stages) if served.can_batch else 0
        request = Decode(
            slot.sequence, start, (*new, *(draft or ())),
            sampling=None if draft is None else self._text.sampling, is_cached=served.is_cached,
            index=slot.sent, follows=follows, draft=len(draft or ()), adapter=slot.adapter,
            max_batch=max_batch,
        )  # fmt: skip
        if served.is_cached:
            slot.tokens, slot.sent = slot.tokens + new, slot.sent + 1
        return deployment.send(request)

"""One model's stay on the nodes, and the requests that use it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.core.tasks import FailureSignal, run_guarded
from hecopipe.pipeline.decoding import Array, Call, Decode
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.serving.deployment import Deployment, Interrupted
from hecopipe.schema.plan import Segment

if TYPE_CHECKING:
    from hecopipe.inference.text_processor import Generation

log = logging.getLogger(__name__)

# A long prompt goes in parts, which bounds its memory and lets other requests in between.
_PREFILL_CHUNK_TOKENS = 256
_PROMISE_S = 2.0


class InferenceEngine:
    def __init__(self, model_id: str) -> None:
        self.id, self.progress = model_id, "checking the model and getting its weights"
        self.deployment: Deployment | None = None
        self.ended, self.has_ended = FailureSignal(), False
        self.users, self.used_at, self.is_unwanted = 0, time.monotonic(), False
        self.promised_until = 0.0
        self._cached_tokens, self._room = 0, asyncio.Condition()

    @property
    def is_loaded(self) -> bool:
        return bool(self.deployment and self.deployment.plan) and not self.has_ended

    @property
    def is_promised(self) -> bool:
        return time.monotonic() < self.promised_until

    def promise(self) -> None:
        """Its loader gets to use it, or two clients could keep evicting each other."""
        self.promised_until = time.monotonic() + _PROMISE_S

    def say(self, text: str) -> None:
        if text != self.progress:
            log.info("model %s: %s", self.id, text)
        self.progress = text

    def end(self, error: BaseException | None = None) -> None:
        self.has_ended = True
        self.ended.set(error or NotFoundError("the model has been unloaded: load it again"))

    @contextmanager
    def used(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users, self.used_at = self.users - 1, time.monotonic()

    async def generate(self, text: Generation, emit: Callable[[int, str], Awaitable[None]]) -> None:
        """Stages that have lost their caches are given all tokens again, as a longer prompt."""
        async with self._room_for(text.most_tokens):
            while not text.finish:
                deployment = await self._ready()
                sequence = next(deployment.sequence_ids)
                try:
                    with suppress(Interrupted):
                        await self._go_on(deployment, sequence, text, emit)
                finally:
                    deployment.free(sequence)

    async def call(
        self, stage: int, layers: Segment | None, inputs: Array, gradient: Array | None
    ) -> Array:
        """It is not tried on another plan, whose stages may have other layers."""
        deployment = await self._ready()
        assert deployment.plan is not None
        now = [str(each) for each in deployment.plan.segments]
        if layers and now[stage : stage + 1] != [str(layers)]:
            raise HecopipeError(f"stage {stage} no longer has {layers}: ask for the stages again")
        if stage >= len(now):
            raise InputError(f"there is no stage {stage}: the model is on {len(now)}")
        try:
            answer = await deployment.ask(
                Call(next(deployment.sequence_ids), inputs, gradient), stage
            )
        except Interrupted:
            raise HecopipeError("a stage was lost: ask for the stages again") from None
        assert answer.result is not None
        return answer.result

    async def _go_on(
        self,
        deployment: Deployment,
        sequence: int,
        text: Generation,
        emit: Callable[[int, str], Awaitable[None]],
    ) -> None:
        position, is_cached = 0, deployment.served.is_cached
        while not text.finish and deployment.is_ready.is_set():
            end = (
                min(position + _PREFILL_CHUNK_TOKENS, len(text.tokens))
                if is_cached
                else len(text.tokens)
            )
            sampling = text.sampling if end == len(text.tokens) else None
            tokens = tuple(text.tokens[position:end])
            answer = await deployment.ask(Decode(sequence, position, tokens, sampling, is_cached))
            if answer.has_expired:
                return
            position = end * is_cached
            if sampling:
                await emit(answer.token, text.add(answer.token))

    async def _ready(self) -> Deployment:
        assert self.deployment is not None
        while not self.deployment.is_ready.is_set():
            await run_guarded(self.deployment.is_ready.wait(), self.ended.wait())
        return self.deployment

    @asynccontextmanager
    async def _room_for(self, tokens: int) -> AsyncIterator[None]:
        assert self.deployment is not None
        most = self.deployment.served.cache_tokens
        async with self._room:
            await self._room.wait_for(lambda: self._cached_tokens + tokens <= most)
            self._cached_tokens += tokens
        try:
            yield
        finally:
            self._cached_tokens -= tokens
            async with self._room:
                self._room.notify_all()

"""Running requests on one served model."""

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
_Emit = Callable[[int, str], Awaitable[None]]  # gets a token, and the text that it adds

# A long prompt goes in parts, which bounds its memory and lets other requests in between.
_PREFILL_CHUNK_TOKENS = 256
_PIN_S = 2.0


class InferenceEngine:
    """Runs a served model's requests concurrently, as far as its KV cache has room."""

    def __init__(self, model_id: str) -> None:
        self.id, self.progress = model_id, "checking the model and getting its weights"
        self.deployment: Deployment | None = None
        self.ended, self.has_ended = FailureSignal(), False
        self.users, self.used_at, self.is_evicted = 0, time.monotonic(), False
        self.pinned_until = 0.0
        self._cached_tokens, self._kv_cache_freed = 0, asyncio.Condition()

    @property
    def is_loaded(self) -> bool:
        return bool(self.deployment and self.deployment.plan) and not self.has_ended

    @property
    def is_pinned(self) -> bool:
        return time.monotonic() < self.pinned_until

    def pin(self) -> None:
        """Block eviction briefly, so that two clients cannot keep evicting each other's model."""
        self.pinned_until = time.monotonic() + _PIN_S

    def report(self, text: str) -> None:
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

    async def generate(self, text: Generation, emit: _Emit) -> None:
        """Generate `text` to its end. If the stages lose the KV cache, prefill all tokens again."""
        async with self._reserve_kv_cache(text.most_tokens):
            while not text.finish:
                with suppress(Interrupted):
                    await _decode(await self._ready(), text, emit)

    async def call(
        self, stage: int, layers: Segment | None, inputs: Array, gradient: Array | None
    ) -> Array:
        """Run one stage, without retrying on a new plan, whose stages may have other layers."""
        deployment = await self._ready()
        assert deployment.plan is not None
        now = [str(each) for each in deployment.plan.segments]
        if layers and now[stage : stage + 1] != [str(layers)]:
            raise HecopipeError(f"stage {stage} no longer has {layers}: ask for the stages again")
        if stage >= len(now):
            raise InputError(f"there is no stage {stage}: the last is stage {len(now) - 1}")
        call = Call(next(deployment.sequence_ids), inputs, gradient)
        try:
            answer = await deployment.ask(call, stage)
        except Interrupted:
            raise HecopipeError("a stage was lost: ask for the stages again") from None
        assert answer.result is not None
        return answer.result

    async def _ready(self) -> Deployment:
        assert self.deployment is not None
        while not self.deployment.is_ready.is_set():
            await run_guarded(self.deployment.is_ready.wait(), self.ended.wait())
        return self.deployment

    @asynccontextmanager
    async def _reserve_kv_cache(self, tokens: int) -> AsyncIterator[None]:
        assert self.deployment is not None
        limit = self.deployment.served.cache_tokens
        async with self._kv_cache_freed:
            await self._kv_cache_freed.wait_for(lambda: self._cached_tokens + tokens <= limit)
            self._cached_tokens += tokens
        try:
            yield
        finally:
            self._cached_tokens -= tokens
            async with self._kv_cache_freed:
                self._kv_cache_freed.notify_all()


async def _decode(deployment: Deployment, text: Generation, emit: _Emit) -> None:
    """Prefill and decode one sequence until it ends, or until the stages lose its KV cache."""
    sequence, position, is_cached = next(deployment.sequence_ids), 0, deployment.served.is_cached
    try:
        while not text.finish and deployment.is_ready.is_set():
            length = len(text.tokens)
            end = min(position + _PREFILL_CHUNK_TOKENS, length) if is_cached else length
            sampling = text.sampling if end == length else None
            tokens = tuple(text.tokens[position:end])
            answer = await deployment.ask(Decode(sequence, position, tokens, sampling, is_cached))
            if answer.has_expired:
                return
            position = end * is_cached
            if sampling:
                await emit(answer.token, text.add(answer.token))
    finally:
        deployment.free(sequence)

"""Running requests on one served model."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.core.tasks import FailureSignal, run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.pipeline.decoding import Array, Call
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.serving.decoder import Emit, SequenceDecoder
from hecopipe.scheduler.serving.deployment import Deployment, Interrupted, checked
from hecopipe.schema.plan import Segment
from hecopipe.storage.model_files import AdapterRef

if TYPE_CHECKING:
    from hecopipe.inference.text_processor import Generation
    from hecopipe.scheduler.serving.served import Variant

log = logging.getLogger(__name__)

_PIN_S = 2.0


class InferenceEngine:
    """Runs the requests to a base model and its adapters, as far as the KV cache has room."""

    def __init__(self, model_id: str) -> None:
        self.id, self.progress = model_id, "checking the model and getting its weights"
        self.deployment: Deployment | None = None
        self.ended, self.has_ended = FailureSignal(), False
        self.users, self.used_at, self.is_evicted = 0, time.monotonic(), False
        self.pinned_until, self.stays = 0.0, False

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

    def id_of(self, tuning: AdapterRef | None) -> str:
        return f"{self.id}-{digest(tuning)}" if tuning else self.id

    async def load(self, tuning: AdapterRef | None, compute: ComputeThread) -> str:
        """Load any adapter beside the base, and return the id that requests give for it."""
        assert self.deployment is not None
        model_id = self.id_of(tuning)
        await compute.call(partial(self.deployment.served.add_variant, model_id, tuning))
        await self._ready(self.variant(model_id))
        return model_id

    def variant(self, model_id: str) -> Variant:
        if self.deployment and (found := self.deployment.served.variants.get(model_id)):
            return found
        raise NotFoundError("that model is not loaded: load it again")

    async def generate(self, variant: Variant, text: Generation, emit: Emit) -> None:
        """Generate `text` to its end. If the stages lose the KV cache, prefill all tokens again."""
        decoder = SequenceDecoder(await self._ready(variant), text, variant, emit)
        while not text.finish:
            with suppress(Interrupted):
                await self._ready(variant)
                await decoder.run()

    async def call(
        self,
        variant: Variant,
        stage: int,
        layers: Segment | None,
        inputs: Array,
        gradient: Array | None,
    ) -> Array:
        """Run one stage, without retrying on a new plan, whose stages may have other layers."""
        deployment = await self._ready(variant)
        assert deployment.plan is not None
        now = [str(each) for each in deployment.plan.segments]
        if layers and now[stage : stage + 1] != [str(layers)]:
            raise HecopipeError(f"stage {stage} no longer has {layers}: ask for the stages again")
        if stage >= len(now):
            raise InputError(f"there is no stage {stage}: the last is stage {len(now) - 1}")
        call = Call(next(deployment.sequence_ids), inputs, gradient, variant.number)
        try:
            answer = checked(await deployment.send(call, stage))
        except Interrupted:
            raise HecopipeError("a stage was lost: ask for the stages again") from None
        assert answer.result is not None
        return answer.result

    async def _ready(self, variant: Variant) -> Deployment:
        deployment = self.deployment
        assert deployment is not None
        while not deployment.has(variant):
            await run_guarded(deployment.is_ready.wait(), self.ended.wait())
            with suppress(Interrupted):
                await deployment.provide(variant)
        return deployment


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]

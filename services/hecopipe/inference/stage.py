"""Running one stage of a served model: a request in, and the next stage's or the answer out."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hecopipe import codec
from hecopipe.core.errors import InputError, describe
from hecopipe.inference.sampling import sample
from hecopipe.model.config import context_length
from hecopipe.model.executor import StageExecutor
from hecopipe.pipeline.decoding import (
    MAX_REQUESTS,
    SEQUENCE_LIFE_S,
    Answer,
    Array,
    Call,
    Decode,
    Forget,
    Question,
    check_array_bytes,
)
from hecopipe.schema.plan import Segment


@dataclass
class _Sequence:
    kv_cache: Any
    tokens: list[int] = field(default_factory=list)
    used_at: float = 0.0


class ServingStage:
    """Runs one segment of a served model, and keeps a KV cache for each sequence."""

    def __init__(self, executor: StageExecutor, segment: Segment) -> None:
        self._executor, self._model, self._segment = executor, executor.cut, segment
        self._device, self.weight_bytes = executor.device, executor.weight_bytes
        executor.model.requires_grad_(False)
        self._sequences: dict[int, _Sequence] = {}  # least recently used first

    def answer(self, question: Question) -> Decode | Answer | None:
        """Handle a request. A failure, even out of memory, is returned so that others go on."""
        if isinstance(question, Forget):
            self._sequences.pop(question.sequence, None)
            return None
        try:
            return self._decode(question) if isinstance(question, Decode) else self._call(question)
        except Exception as error:
            is_bad_input = isinstance(error, InputError)
            return Answer(question.sequence, error=describe(error), is_bad_input=is_bad_input)

    def expire(self) -> None:
        """Drop the KV caches of sequences that are stale or over the limit, oldest first."""
        for number, sequence in list(self._sequences.items()):
            is_old = time.monotonic() - sequence.used_at > SEQUENCE_LIFE_S
            if is_old or len(self._sequences) > MAX_REQUESTS:
                del self._sequences[number]

    @torch.no_grad()
    def _decode(self, work: Decode) -> Decode | Answer:
        segment, sequence = self._segment, self._sequences.pop(work.sequence, None)
        if not work.position:
            sequence = _Sequence(self._model.new_cache() if work.is_cached else None)
        if sequence is None or len(sequence.tokens) != work.position:
            return Answer(work.sequence, has_expired=True)
        if segment.embeds:
            inputs = torch.tensor([work.tokens], device=self._device)
        else:
            inputs = codec.decode(work.payload, self._device)
        hidden = self._executor.forward(segment, inputs, kv_cache=sequence.kv_cache).output
        sequence.tokens += work.tokens
        if work.is_cached:
            sequence.used_at, self._sequences[work.sequence] = time.monotonic(), sequence
            self.expire()
        if not segment.head:
            return replace(work, payload=codec.encode(hidden, self._executor.spec.codec))
        if work.sampling is None:
            return Answer(work.sequence)
        logits = self._model.logits(hidden[:, -1])
        return Answer(work.sequence, sample(logits, sequence.tokens, work.sampling))

    def _call(self, call: Call) -> Answer:
        """Run a forward or backward pass. Backward repeats the forward, so no state is kept."""
        segment, inputs = self._segment, self._checked(call.inputs)
        with torch.set_grad_enabled(call.gradient is not None):
            if segment.embeds:
                inputs = self._model.hidden(inputs, 0, 0)
            inputs.requires_grad_(call.gradient is not None)
            output = self._model.hidden(inputs, segment.start, segment.end)
            if segment.head:
                output = self._model.logits(output.flatten(0, 1)).unflatten(0, output.shape[:2])
        if call.gradient is not None:
            shape = tuple(output.shape)
            if (call.gradient.shape, call.gradient.dtype) != (shape, "float32"):
                raise InputError(f"the gradient must be floats of the output's shape, {shape}")
            gradient = torch.from_numpy(call.gradient.values()).to(self._device)
            (output,) = torch.autograd.grad(output, inputs, gradient)
        return Answer(call.sequence, result=Array.of(output.detach().cpu().numpy()))

    def _checked(self, array: Array) -> torch.Tensor:
        values, config = (
            torch.from_numpy(array.values()),
            self._model.model.config.get_text_config(),
        )
        vocabulary, width = config.vocab_size, config.hidden_size
        if self._segment.embeds:
            has_ids = array.dtype == "int64" and values.ndim == 2 and values.numel() > 0
            if not (has_ids and 0 <= values.min() <= values.max() < vocabulary):
                raise InputError(f"the first stage takes (rows, tokens) of ids under {vocabulary}")
        elif array.dtype != "float32" or array.shape[2:] != (width,) or not values.numel():
            raise InputError(f"this stage takes floats of (rows, tokens, {width})")
        rows, length = array.shape[:2]
        if length > (context := context_length(config) or length):
            raise InputError(
                f"a row of {length} tokens is longer than the model's context of {context}"
            )
        check_array_bytes(4 * rows * length * (vocabulary if self._segment.head else width))
        return values.to(self._device)

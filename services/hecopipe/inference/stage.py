"""Running one stage of a served model: requests in, and the next stage's or the answers out."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from hecopipe import codec
from hecopipe.inference.adapters import AdapterSet
from hecopipe.inference.sampling import sample
from hecopipe.inference.stage_calls import run_call
from hecopipe.model.executor import StageExecutor
from hecopipe.model.kv_cache import BatchCache, CachedRow
from hecopipe.pipeline.decoding import (
    CACHE_LIFE_S,
    MAX_SEQUENCES,
    Answer,
    Call,
    Decode,
    Forget,
    Question,
)
from hecopipe.schema.plan import Segment

# A batch's padding may be as large as its rows' caches, plus this many tokens.
_FREE_PADDING_TOKENS = 1024


@dataclass
class _Sequence:
    kv_cache: Any  # a `CachedRow`, or else the architecture's own cache
    tokens: list[int] = field(default_factory=list)
    next_index: int = 0
    used_at: float = 0.0


class ServingStage:
    """Runs one segment of a served model, and keeps a KV cache for each sequence."""

    def __init__(self, executor: StageExecutor, segment: Segment) -> None:
        self._executor, self._model, self._segment = executor, executor.cut, segment
        self._device, self.weight_bytes = executor.device, executor.weight_bytes
        executor.model.requires_grad_(False)
        self._adapters = AdapterSet(executor.model, executor.cut.structure, executor.device)
        self._sequences: dict[int, _Sequence] = {}  # least recently used first
        self._queue: list[Decode | Call] = []
        self._forgotten: deque[int] = deque(maxlen=4 * MAX_SEQUENCES)

    def accept(self, question: Question) -> None:
        if isinstance(question, Forget):
            self._sequences.pop(question.sequence, None)
            self._queue = [each for each in self._queue if each.sequence != question.sequence]
            self._forgotten.append(question.sequence)  # a request for it may be on its way
        elif question.sequence not in self._forgotten:
            self._queue.append(question)

    def advance(self) -> Sequence[Decode | Answer]:
        """Run the next batch, if any. A failure is returned as answers, so that others go on."""
        if not (ready := list(filter(self._is_ready, self._queue))):
            return []
        first = ready[0]
        batch = [] if isinstance(first, Call) else self._batch(first, ready[1:])
        taken: Sequence[Decode | Call] = batch or [first]
        self._queue = [each for each in self._queue if all(each is not t for t in taken)]
        try:
            self._adapters.use(first.adapter)
            if isinstance(first, Call):
                return [
                    Answer(first.sequence, result=run_call(self._executor, self._segment, first))
                ]
            if not batch:
                return [Answer(first.sequence, index=first.index, has_expired=True)]
            return self._decode(batch)
        except Exception as error:
            return [
                Answer.of_error(each.sequence, error, getattr(each, "index", 0)) for each in taken
            ]

    def add_adapter(self, number: int, file: Path) -> None:
        self._adapters.add(number, load_file(file))

    def expire(self) -> None:
        """Drop the KV caches of sequences that are stale or over the limit, oldest first."""
        for number, sequence in list(self._sequences.items()):
            is_old = time.monotonic() - sequence.used_at > CACHE_LIFE_S
            if is_old or len(self._sequences) > MAX_SEQUENCES:
                del self._sequences[number]

    def _is_ready(self, question: Decode | Call) -> bool:
        """Links keep no order, so a part of a prompt may have to wait for the one before."""
        return isinstance(question, Call) or not question.follows or self._has_cache(question)

    def _has_cache(self, work: Decode) -> bool:
        sequence = self._sequences.get(work.sequence)
        return work.index == (sequence.next_index if sequence else 0)

    def _batch(self, first: Decode, others: Sequence[Decode | Call]) -> list[Decode]:
        """Return `first` with the requests that can share its pass, or none if it has expired."""
        batch = [first] if self._has_cache(first) else []
        for work in others if batch else ():
            if isinstance(work, Decode) and len(batch) < first.max_batch and self._has_cache(work):
                lengths = [each.position for each in (*batch, work)]
                padding = len(lengths) * max(lengths) - sum(lengths)
                is_alike = (work.adapter, len(work.tokens)) == (first.adapter, len(first.tokens))
                if is_alike and padding <= sum(lengths) + _FREE_PADDING_TOKENS:
                    batch.append(work)
        return batch

    @torch.no_grad()
    def _decode(self, batch: Sequence[Decode]) -> Sequence[Decode | Answer]:
        segment, sequences = self._segment, list(map(self._take_sequence, batch))
        if segment.embeds:
            inputs = torch.tensor([work.tokens for work in batch], device=self._device)
        else:
            inputs = torch.cat([codec.decode(work.payload, self._device) for work in batch])
        cache = sequences[0].kv_cache
        if batch[0].max_batch:
            cache = BatchCache([each.kv_cache for each in sequences], self._model.structure.blocks)
        hidden = self._executor.forward(segment, inputs, kv_cache=cache).output
        for work, sequence in zip(batch, sequences, strict=True):
            sequence.tokens += work.tokens
            if work.is_cached:
                sequence.used_at, self._sequences[work.sequence] = time.monotonic(), sequence
        self.expire()
        if segment.head:
            return self._answers(batch, sequences, hidden)
        payloads = (codec.encode(row, self._executor.spec.codec) for row in hidden.split(1))
        return [replace(work, payload=each) for work, each in zip(batch, payloads, strict=True)]

    def _take_sequence(self, work: Decode) -> _Sequence:
        if not (sequence := self._sequences.pop(work.sequence, None)):
            is_own = work.is_cached and not work.max_batch
            sequence = _Sequence(self._model.new_cache() if is_own else None)
        if work.max_batch:
            sequence.kv_cache = sequence.kv_cache or CachedRow()
            sequence.kv_cache.length = work.position
        del sequence.tokens[work.position :]
        sequence.next_index += 1
        return sequence

    def _answers(
        self, batch: Sequence[Decode], sequences: Sequence[_Sequence], hidden: torch.Tensor
    ) -> list[Answer]:
        counts = [work.draft + 1 if work.sampling else 0 for work in batch]
        last = torch.cat([row[len(row) - n :] for row, n in zip(hidden, counts, strict=True)])
        logits = (self._model.logits(last) if len(last) else last).split(counts)
        return list(map(_verify, batch, (each.tokens for each in sequences), logits))


def _verify(work: Decode, tokens: list[int], logits: torch.Tensor) -> Answer:
    """Sample after each draft token for as long as the draft is what was sampled."""
    known, token, accepted = len(tokens) - work.draft, 0, 0
    for accepted, row in enumerate(logits):
        assert work.sampling is not None
        token = sample(row, tokens[: known + accepted], work.sampling)
        if tokens[known + accepted :][:1] != [token]:
            break
    return Answer(work.sequence, token, index=work.index, accepted=accepted)

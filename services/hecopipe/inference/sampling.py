"""Sampling a token from logits, as transformers does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from hecopipe.core.seeds import derive_seed
from hecopipe.pipeline.decoding import Sampling


def sample(logits: torch.Tensor, seen: Sequence[int], sampling: Sampling) -> int:
    """Draw the next token, seeded by position so that recovery does not change the text."""
    scores: Any = logits.float().cpu().view(1, -1)
    tokens: Any = torch.tensor([seen])
    if sampling.repetition_penalty != 1:
        scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(tokens, scores)
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts = tokens[0, sampling.prompt_tokens :].bincount(minlength=scores.shape[1])
        scores = scores - sampling.frequency_penalty * counts
        scores = scores - sampling.presence_penalty * counts.sign()
    if not sampling.temperature:
        return int(scores.argmax())
    scores = (scores - scores.max()).double() / sampling.temperature
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(tokens, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(tokens, scores)
    generator = torch.Generator().manual_seed(derive_seed(sampling.seed, "token", len(seen)))
    return int(torch.multinomial(scores.softmax(-1), 1, generator=generator))

"""Checking on a tiny copy that an architecture gives the same results when split into stages."""

from __future__ import annotations

import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.model.balancing import balancing_weight
from hecopipe.model.config import context_length
from hecopipe.model.cut import CutModel
from hecopipe.model.kv_cache import BatchCache, CachedRow
from hecopipe.model.loading import load_segments
from hecopipe.model.structure import ModelStructure, find_structure, tiny_model
from hecopipe.schema.plan import Segment

_CPU = torch.device("cpu")
_TOLERANCE = 1e-4
_ROW_TOKENS = 12


def checked_structure(config: PreTrainedConfig) -> ModelStructure:
    """Return a model's structure, or raise `InputError` if splitting changes its results."""
    try:
        whole = tiny_model(config)
        structure = find_structure(whole)
        _check(whole, structure)
    except Exception as error:
        raise InputError(
            f"the architecture {config.model_type!r} cannot be split into stages "
            f"({describe(error)}): choose a model of another family"
        ) from error
    return structure


@torch.no_grad()
def can_cache(config: PreTrainedConfig, structure: ModelStructure) -> bool:
    """Return whether stages that each keep a KV cache give the whole model's logits."""
    whole, generator = tiny_model(config), torch.Generator().manual_seed(0)
    tokens = torch.randint(
        whole.config.get_text_config().vocab_size, (1, _ROW_TOKENS), generator=generator
    )
    try:
        expected = whole(input_ids=tokens, use_cache=False).logits[0]
        model = CutModel(whole, structure)
        spans = [(0, 0), *pairwise(range(structure.blocks + 1))]
        caches = {span: model.new_cache() for span in spans}
        outputs = []
        for hidden in tokens.split([5, 4, 1, 1, 1], dim=1):
            for (start, end), cache in caches.items():
                hidden = model.hidden(hidden, start, end, cache=cache)
            outputs.append(model.logits(hidden[0]))
        _compare(torch.cat(outputs), expected, "")
    except Exception:
        return False
    return True


@torch.no_grad()
def can_batch(config: PreTrainedConfig, structure: ModelStructure) -> bool:
    """Return whether stages can run unlike sequences as one batch, and cut their caches back."""
    if not _has_plain_attention(config):
        return False
    whole, generator = tiny_model(config), torch.Generator().manual_seed(0)
    vocabulary = whole.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (2, _ROW_TOKENS), generator=generator)
    spans = [(0, 0), *pairwise(range(structure.blocks + 1))]
    caches = {span: (CachedRow(), CachedRow()) for span in spans}

    def run(starts: dict[int, int], count: int) -> torch.Tensor:
        hidden = torch.stack([tokens[row, at : at + count] for row, at in starts.items()])
        for span, rows in caches.items():
            for row, at in starts.items():
                rows[row].length = at
            cache = BatchCache([rows[row] for row in starts], structure.blocks)
            hidden = model.hidden(hidden, *span, cache=cache)
        return model.logits(hidden[:, -1])

    try:
        expected = whole(input_ids=tokens, use_cache=False).logits
        model = CutModel(whole, structure)
        _compare(run({0: 0, 1: 0}, 9), expected[:, 8], "")
        _compare(run({0: 2, 1: 8}, 3), expected[[0, 1], [4, 10]], "")
        _compare(run({0: 5, 1: 11}, 1), expected[[0, 1], [5, 11]], "")
    except Exception:
        return False
    return True


def can_slice(config: PreTrainedConfig, structure: ModelStructure) -> bool:
    """Return whether rows can be trained a slice at a time, through a KV cache.

    A mixture's balancing loss is of whole rows.
    """
    is_plain = not balancing_weight(config) and _has_plain_attention(config)
    return is_plain and can_cache(config, structure)


def _has_plain_attention(config: PreTrainedConfig) -> bool:
    """Recurrent layers overwrite their state, and some rotary embeddings depend on the length."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", None))
    if "dynamic" in rope or "longrope" in rope:
        return False
    try:
        layers = DynamicCache(config=config).layers
    except Exception:
        return False
    return all(type(each) in (DynamicLayer, DynamicSlidingWindowLayer) for each in layers)


def _check(whole: Any, structure: ModelStructure) -> None:
    generator = torch.Generator().manual_seed(0)
    length = min(_ROW_TOKENS, context_length(whole.config) or _ROW_TOKENS)
    tokens = torch.randint(
        whole.config.get_text_config().vocab_size, (2, max(2, length)), generator=generator
    )
    logits = whole(input_ids=tokens, use_cache=False).logits
    probe = torch.randn(logits.shape, generator=generator).flatten(0, 1)
    logits.flatten(0, 1).backward(probe)

    parts = _load_in_parts(whole, structure)
    # Every cut is tried, whichever the planner will choose.
    spans = [(0, 0), *pairwise(range(structure.blocks + 1))]
    owners = [parts[0], *(parts[1 + start % 2] for start, _ in spans[1:])]
    hops: list[tuple[torch.Tensor, torch.Tensor]] = []
    inputs = tokens
    for part, (start, end) in zip(owners, spans, strict=True):
        output = part.hidden(inputs, start, end)
        inputs = output.detach().requires_grad_()
        hops.append((output, inputs))
    staged = parts[-1].logits(inputs.flatten(0, 1))
    _compare(staged, logits.flatten(0, 1), "its stages give other logits than the whole model")

    staged.backward(probe)
    for output, received in reversed(hops):
        output.backward(received.grad)
    expected = {name: p.grad for name, p in whole.named_parameters() if p.grad is not None}
    largest = max(each.abs().max() for each in expected.values())
    for part in parts:
        for name, parameter in part.model.named_parameters():
            if parameter.grad is not None:
                expected[name] = expected.get(name, 0) - parameter.grad
    if not all(left.abs().max() <= _TOLERANCE * largest for left in expected.values()):
        raise HecopipeError("its stages give other gradients than the whole model")

    # Rows are padded on the right and get no mask.
    shorter = whole(input_ids=tokens[:, :-1], use_cache=False).logits
    _compare(shorter, logits[:, :-1], "a token's output depends on later tokens")


def _load_in_parts(whole: Any, structure: ModelStructure) -> list[CutModel]:
    """Load the embedding, even blocks, odd blocks and head apart, so no block has a neighbour."""
    last = structure.blocks
    groups = [
        [Segment("", 0, 0, embeds=True)],
        [Segment("", block, block + 1) for block in range(0, last, 2)],
        [Segment("", block, block + 1) for block in range(1 % last, last, 2)],
        [Segment("", last, last, head=True)],
    ]
    with tempfile.TemporaryDirectory() as folder:
        whole.save_pretrained(folder)
        models = [load_segments(Path(folder), whole.config, structure, g, _CPU) for g in groups]
    return [CutModel(model, structure) for model in models]


def _compare(got: torch.Tensor, expected: torch.Tensor, problem: str) -> None:
    if not (got - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise HecopipeError(problem)

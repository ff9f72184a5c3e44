"""Measuring what a model's parts cost on this device, before any weights are here."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig

from hecopipe.model.anatomy import Anatomy
from hecopipe.model.config import with_vocabulary
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import add_lora
from hecopipe.model.loss import head_loss
from hecopipe.plan import LayerCosts, Segment
from hecopipe.spec import DEFAULT_SEQ_LEN, TrainSpec

# The head's cost grows in line with the vocabulary, so a slice of it is timed.
_VOCABULARY = 8192
_MOST_TOKENS = 512
_REPEATS = 4


def measure_costs(
    config: PreTrainedConfig, anatomy: Anatomy, spec: TrainSpec, device: torch.device
) -> LayerCosts:
    small = with_vocabulary(config, _VOCABULARY)
    middle = anatomy.blocks // 2
    holding = [Segment("", middle, middle + 1, embeds=True, head=True)]
    model = load_segments(None, small, anatomy, holding, device)
    if not spec.full:
        add_lora(model, anatomy, spec)
    cut, precision = CutModel(model, anatomy), Precision.for_training(device, spec)

    length = min(spec.seq_len or DEFAULT_SEQ_LEN, _MOST_TOKENS)
    rows = max(1, min(spec.batch_size // (spec.microbatches or 1), _MOST_TOKENS // length))
    tokens = torch.randint(small.vocab_size, (rows, length), device=device)
    with torch.no_grad():
        hidden = cut.hidden(tokens, 0, 0)

    def both_passes(inputs: torch.Tensor, start: int, end: int) -> None:
        with precision():
            output = cut.hidden(inputs, start, end)
        if output.requires_grad:
            output.backward(torch.ones_like(output))

    def per_token(work: Callable[[], object]) -> float:
        return min(_seconds(work, device) for _ in range(_REPEATS)) / tokens.numel()

    head_s = per_token(lambda: head_loss(cut, hidden, tokens, precision, 1.0))
    return LayerCosts(
        embedding_s=per_token(lambda: both_passes(tokens, 0, 0)),
        block_s=per_token(lambda: both_passes(hidden.clone().requires_grad_(), middle, middle + 1)),
        head_s=head_s * config.vocab_size / small.vocab_size,
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    # Processor time where it can be had, so that other nodes on this machine do not count.
    alone = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if alone else time.perf_counter
    start = clock()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - start

"""Measuring the time and memory that a model's layers take on this device, without its weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import torch
from transformers import PreTrainedConfig

from hecopipe.model.compact import Compact
from hecopipe.model.config import with_vocabulary
from hecopipe.model.device import Precision
from hecopipe.model.executor import StageExecutor
from hecopipe.model.loss import head_loss
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Capacity, Segment
from hecopipe.schema.spec import DEFAULT_SEQ_LEN, TrainSpec

# The head's cost grows in line with the vocabulary, so a slice of it is timed.
_VOCABULARY = 8192
_TOKENS, _FEW_TOKENS = 256, 32
# Wall-clock windows, long enough that a device that is throttled intermittently looks slow.
_BLOCK_WINDOW_S, _OTHER_WINDOW_S = 0.25, 0.05


def measure_costs(
    config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec, device: torch.device
) -> Capacity:
    small = with_vocabulary(config, _VOCABULARY)
    middle = structure.blocks // 2
    segments = [Segment("", middle, middle + 1, embeds=True, head=True)]
    executor = StageExecutor.load(None, small, structure, segments, spec, device)
    model, cut, precision = executor.model, executor.cut, Precision.for_training(device, spec)

    length = min(spec.seq_len or DEFAULT_SEQ_LEN, 2 * _TOKENS)
    tokens = torch.randint(small.vocab_size, (-(-_TOKENS // length), length), device=device)
    with torch.no_grad():
        hidden = cut.hidden(tokens, 0, 0)
    many, few = tokens.numel(), min(length, _FEW_TOKENS)

    def both_passes(inputs: torch.Tensor, start: int, end: int) -> None:
        with precision():
            output = cut.hidden(inputs, start, end)
        if output.requires_grad:
            output.backward(torch.ones_like(output))

    def block(inputs: torch.Tensor) -> None:
        both_passes(inputs.clone().requires_grad_(), middle, middle + 1)

    many_bytes = _kept_bytes(lambda: block(hidden), model.parameters())
    few_bytes = _kept_bytes(lambda: block(hidden[:1, :few]), model.parameters())
    token_bytes = (many_bytes - few_bytes) / (many - few)
    many_s = _seconds(lambda: block(hidden), device, _BLOCK_WINDOW_S)
    few_s = min(_seconds(lambda: block(hidden[:1, :few]), device, _OTHER_WINDOW_S), 0.9 * many_s)
    call_tokens = max(0.0, (few_s * many - many_s * few) / (many_s - few_s))
    embedding_s = _seconds(lambda: both_passes(tokens, 0, 0), device, _OTHER_WINDOW_S)
    head_s = _seconds(
        lambda: head_loss(cut, hidden, tokens, precision, 1.0), device, 2 * _OTHER_WINDOW_S
    )
    return Capacity(
        embedding_s=embedding_s / (many + call_tokens),
        block_s=many_s / (many + call_tokens),
        head_s=head_s / (many + call_tokens) * config.vocab_size / small.vocab_size,
        call_tokens=call_tokens,
        kept_bytes=token_bytes,
        copied_bytes=max(0, round(few_bytes - few * token_bytes)),
    )


def _kept_bytes(work: Callable[[], object], weights: Iterable[torch.Tensor] = ()) -> int:
    """Return the bytes that autograd saves for the backward pass, not counting `weights`."""
    weight_addresses = {each.untyped_storage().data_ptr() for each in weights if _has_storage(each)}
    sizes: dict[int, int] = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        if _has_storage(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        work()
    return sum(size for address, size in sizes.items() if address not in weight_addresses)


def _has_storage(tensor: torch.Tensor) -> bool:
    return not (isinstance(tensor, Compact) or tensor.is_meta)


def _seconds(work: Callable[[], object], device: torch.device, window_s: float) -> float:
    def run() -> float:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start, count = run(), 1  # the first call sets things up
    while (end := run()) - start < window_s:
        count += 1
    return (end - start) / count

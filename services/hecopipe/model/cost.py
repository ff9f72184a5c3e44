"""Measuring the time and memory that a model's layers take on this device, without its weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
from transformers import PreTrainedConfig

from hecopipe.model.compact import Compact
from hecopipe.model.config import with_vocabulary
from hecopipe.model.device import Precision, synchronize
from hecopipe.model.executor import StageExecutor
from hecopipe.model.loss import head_loss
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Capacity, Segment
from hecopipe.schema.spec import DEFAULT_SEQ_LEN, TrainSpec

# The head's cost grows in line with the vocabulary, so a slice of it is timed.
_VOCABULARY = 8192
_TOKENS, _FEW_TOKENS = 256, 32
_WIDE = 2048  # a CPU takes seconds for each pass of a wider block, so gets fewer tokens
# Wall-clock windows, long enough that a device that is throttled intermittently looks slow.
_BLOCK_WINDOW_S, _OTHER_WINDOW_S = 0.25, 0.05


class _Trial:
    """The embedding, one block and a slice of the head, with some made-up tokens."""

    def __init__(
        self,
        config: PreTrainedConfig,
        structure: ModelStructure,
        spec: TrainSpec,
        device: torch.device,
        shape: tuple[int, int],
    ) -> None:
        small, self._block = with_vocabulary(config, _VOCABULARY), structure.blocks // 2
        segments = [Segment("", self._block, self._block + 1, embeds=True, head=True)]
        self.cut = StageExecutor.load(None, small, structure, segments, spec, device).cut
        self.precision = Precision.for_training(device, spec)
        self.vocabulary = small.get_text_config().vocab_size
        self.tokens = torch.randint(self.vocabulary, shape, device=device)
        with torch.no_grad():
            self.many = self.cut.hidden(self.tokens, 0, 0)
        self.few = self.many[:1, : max(1, min(shape[1], _FEW_TOKENS, shape[0] * shape[1] // 2))]

    def both_passes(self, inputs: torch.Tensor, start: int, end: int) -> None:
        with self.precision():
            output = self.cut.hidden(inputs, start, end)
        if output.requires_grad:
            output.backward(torch.ones_like(output))

    def block(self, inputs: torch.Tensor) -> None:
        self.both_passes(inputs.clone().requires_grad_(), self._block, self._block + 1)

    def kept_bytes(self) -> tuple[float, int]:
        """Return what a block keeps for its backward pass: for each token, and for each call."""
        many, few = self.tokens.numel(), self.few.shape[1]
        many_bytes, few_bytes = (
            _kept_bytes(partial(self.block, each), self.cut.model.parameters())
            for each in (self.many, self.few)
        )
        token_bytes = (many_bytes - few_bytes) / (many - few)
        return token_bytes, max(0, round(few_bytes - few * token_bytes))


def measure_kept_bytes(
    config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec
) -> tuple[float, int]:
    """Return what a block keeps for each token and each call, from a short trial on the CPU."""
    return _Trial(config, structure, spec, torch.device("cpu"), (2, _FEW_TOKENS)).kept_bytes()


def measure_costs(
    config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec, device: torch.device
) -> Capacity:
    length = min(spec.seq_len or DEFAULT_SEQ_LEN, 2 * _TOKENS)
    is_slow = device.type == "cpu" and config.get_text_config().hidden_size > _WIDE
    rows = -(-(2 * _FEW_TOKENS if is_slow else _TOKENS) // length)
    trial = _Trial(config, structure, spec, device, (rows, length))
    tokens, (token_bytes, call_bytes) = trial.tokens, trial.kept_bytes()
    many, few = tokens.numel(), trial.few.shape[1]
    many_s = _seconds(lambda: trial.block(trial.many), device, _BLOCK_WINDOW_S)
    few_s = min(_seconds(lambda: trial.block(trial.few), device, _OTHER_WINDOW_S), 0.9 * many_s)
    call_tokens = max(0.0, (few_s * many - many_s * few) / (many_s - few_s))
    embedding_s = _seconds(lambda: trial.both_passes(tokens, 0, 0), device, _OTHER_WINDOW_S)
    head = partial(head_loss, trial.cut, trial.many, tokens, trial.precision, 1.0)
    head_s = _seconds(head, device, 2 * _OTHER_WINDOW_S)
    head_s *= config.get_text_config().vocab_size / trial.vocabulary
    return Capacity(
        embedding_s=embedding_s / (many + call_tokens),
        block_s=many_s / (many + call_tokens),
        head_s=head_s / (many + call_tokens),
        call_tokens=call_tokens,
        kept_bytes=token_bytes,
        copied_bytes=call_bytes,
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
        synchronize(device)
        return time.perf_counter()

    start, count = run(), 1  # the first call sets things up
    while (end := run()) - start < window_s:
        count += 1
    return (end - start) / count

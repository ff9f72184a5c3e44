"""A causal language model, whole, on a worker."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.data.examples import read_row
from hecopipe.model.anatomy import Anatomy
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import adapters_alone, add_lora, set_dropout
from hecopipe.model.loss import head_loss
from hecopipe.plan import Plan
from hecopipe.spec import DEFAULT_SEQ_LEN, WORKER_PASS_TOKENS, TrainSpec
from hecopipe.training.coded.learner import Learner, Score


class TextLearner(Learner):
    def __init__(
        self,
        folder: Path | None,
        config: PreTrainedConfig,
        anatomy: Anatomy,
        spec: TrainSpec,
        device: torch.device,
    ) -> None:
        """Without a `folder` it has only the adapters, which is all that the scheduler needs."""
        if folder is None:
            model = adapters_alone(config, anatomy, spec)
        else:
            whole = Plan.whole(anatomy.blocks).segments
            model = load_segments(folder, config, anatomy, whole, device, spec.frozen)
            if not spec.full:
                add_lora(model, anatomy, spec)
        super().__init__(model, spec, device)
        self._cut = CutModel(model, anatomy, recomputes=spec.recompute)

    def _rows_per_pass(self) -> int:
        return max(1, WORKER_PASS_TOKENS // (self._spec.seq_len or DEFAULT_SEQ_LEN))

    def _learn(
        self, rows: Sequence[bytes], scale: float, seed: int, statistics: torch.Tensor
    ) -> Score:
        return self._run(rows, self.precision, scale, seed if self._spec.lora_dropout else None)

    def _score(self, rows: Sequence[bytes]) -> Score:
        return self._run(rows, Precision(self._device, False), None, None)

    def _run(
        self, rows: Sequence[bytes], precision: Precision, scale: float | None, seed: int | None
    ) -> Score:
        unpacked = list(map(read_row, rows))
        (batch,) = split_batch(unpacked, 1)
        inputs = torch.tensor(batch.inputs, device=self._device).view(batch.rows, -1)
        targets = torch.tensor(batch.targets, device=self._device)
        if self._spec.lora_dropout:
            set_dropout(self.model, on=seed is not None)
        with precision():
            hidden = self._cut.hidden(inputs, 0, self._cut.anatomy.blocks, seed)
        loss_sum, gradient = head_loss(self._cut, hidden, targets, precision, scale)
        if gradient is not None:
            hidden.backward(gradient.to(hidden.dtype))
        return Score(loss_sum, count_targets(unpacked))

"""A whole language model on a worker, as a replica of one stage."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from hecopipe.data.batches import count_targets, split_batch
from hecopipe.data.examples import read_row
from hecopipe.model.executor import StageExecutor
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import DEFAULT_SEQ_LEN, WORKER_PASS_TOKENS
from hecopipe.training.coded.learner import Learner, Score


class TextLearner(Learner):
    def __init__(self, executor: StageExecutor) -> None:
        super().__init__(executor.model, executor.spec, executor.device)
        self._executor = executor
        (self._segment,) = Plan.whole(executor.cut.structure.blocks).segments

    def _rows_per_pass(self) -> int:
        return max(1, WORKER_PASS_TOKENS // (self._spec.seq_len or DEFAULT_SEQ_LEN))

    def _learn(
        self, rows: Sequence[bytes], scale: float, seed: int, statistics: torch.Tensor
    ) -> Score:
        return self._score(rows, scale, seed)

    def _score(self, rows: Sequence[bytes], scale: float | None = None, seed: int = 0) -> Score:
        executor, unpacked, trains = self._executor, list(map(read_row, rows)), scale is not None
        (batch,) = split_batch(unpacked, 1)
        inputs = torch.tensor(batch.inputs, device=self._device).view(batch.rows, -1)
        activations = executor.forward(self._segment, inputs, trains=trains, dropout_seed=seed)
        loss_sum = executor.loss(activations, batch.targets, scale)
        if scale is not None:
            executor.balance(activations, batch.lengths, batch.target_counts, scale)
            executor.backward(activations)
        return Score(loss_sum, count_targets(unpacked))

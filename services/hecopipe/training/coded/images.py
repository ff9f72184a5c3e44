"""An image classifier on a worker.

A batch-norm layer normalises by the rows of one pass. Their means and variances go up with the
gradient, and the scheduler keeps the running ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from hecopipe.data.examples import read_labelled_image
from hecopipe.data.pictures import open_tidy
from hecopipe.model.classifier import channels_of
from hecopipe.model.device import Precision
from hecopipe.schema.spec import MIN_NORMALISED_ROWS, TrainSpec
from hecopipe.training.coded.learner import Learner, Score

_IMAGES_PER_PASS = 32


class ImageLearner(Learner):
    def __init__(self, model: Any, processor: Any, spec: TrainSpec, device: torch.device) -> None:
        super().__init__(model.to(device), spec, device)
        self._processor, self._channels = processor, channels_of(model.config)
        # With dropout off, LeViT assumes frozen weights and caches its attention biases.
        self._caches = [each for each in model.modules() if hasattr(each, "attention_bias_cache")]
        for norm in self._norms:
            norm.momentum = 1.0  # a pass then leaves its own statistics in the buffers

    def _rows_per_pass(self) -> int:
        return _IMAGES_PER_PASS

    def _learn(
        self, rows: Sequence[bytes], scale: float, seed: int, statistics: torch.Tensor
    ) -> Score:
        measures = bool(self._norms) and len(rows) >= MIN_NORMALISED_ROWS
        running = self.statistics.clone()
        try:
            for norm in self._norms:
                norm.train(measures)
            loss, score = self._loss(rows, self.precision)
            (loss * scale).backward()
            if measures:
                statistics[:-1].add_(self.statistics, alpha=len(rows))
                statistics[-1] += len(rows)
        finally:
            self.statistics.copy_(running)
            for norm in self._norms:
                norm.eval()
        return score

    def _score(self, rows: Sequence[bytes]) -> Score:
        return self._loss(rows, Precision(self._device, False))[1]

    def _pixels(self, files: Sequence[bytes]) -> torch.Tensor:
        images = [open_tidy(each, self._channels) for each in files]
        pixels: torch.Tensor = self._processor(images, return_tensors="pt").pixel_values
        return pixels

    def _loss(self, rows: Sequence[bytes], precision: Precision) -> tuple[torch.Tensor, Score]:
        classes, files = zip(*map(read_labelled_image, rows), strict=True)
        pixels = self._pixels(files).to(self._device)
        for cache in self._caches:
            cache.attention_bias_cache = {}
        labels = torch.tensor(classes, device=self._device)
        with precision():
            logits = self.model(pixel_values=pixels).logits
        loss = cross_entropy(logits.float(), labels, reduction="sum")
        return loss, Score(loss.item(), len(rows), int((logits.argmax(dim=1) == labels).sum()))

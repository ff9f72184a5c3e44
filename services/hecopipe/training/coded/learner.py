"""A worker's interface to a whole model: set its weights, and get a batch's gradient or loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from hecopipe.model.compact import stored_bytes
from hecopipe.model.device import Precision
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.coded.flat import accumulate_into, flatten, split


class Score(NamedTuple):
    """The loss summed over `targets` tokens or images, and how many images were `correct`."""

    loss_sum: float = 0.0
    targets: int = 0
    correct: int = 0


@dataclass(frozen=True)
class Gradient:
    values: torch.Tensor
    statistics: torch.Tensor  # batch-norm statistics, as in coded.proto's Reply
    score: Score


class PassCancelled(BaseException):
    """Aborts a pass whose result is no longer wanted. `except Exception` does not catch it."""


class Learner(ABC):
    """Wraps a model whose trainable `weights` and batch-norm `statistics` are flat, live views."""

    def __init__(self, model: Any, spec: TrainSpec, device: torch.device) -> None:
        self.model, self._spec, self._device = model, spec, device
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.weights = flatten(self.trainable.values())
        self._norms: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
        ]
        self.statistics = flatten(b for n in self._norms for b in (n.running_mean, n.running_var))
        self.weight_bytes: int = sum(map(stored_bytes, model.parameters()))
        self.precision = Precision.for_training(device, spec)

    def gradient(
        self, rows: Sequence[bytes], targets: float, seed: int, is_wanted: Callable[[], bool]
    ) -> Gradient:
        """Return the gradient of the rows' summed loss divided by `targets`. Poll `is_wanted`
        throughout the forward and backward passes, and raise PassCancelled once it is False."""

        def check(saved: torch.Tensor) -> torch.Tensor:
            if not is_wanted():
                raise PassCancelled
            return saved.detach()

        values = torch.zeros_like(self.weights)
        statistics = self.weights.new_zeros(len(self.statistics) + 1)
        accumulate_into(values, self.trainable.values())
        scores = []
        try:
            with torch.autograd.graph.saved_tensors_hooks(check, check):
                for i, each in enumerate(self._passes(rows)):
                    scores.append(self._learn(each, 1 / targets, seed + i, statistics))
        finally:
            accumulate_into(None, self.trainable.values())
        return Gradient(values, statistics, _total(scores))

    @torch.no_grad()
    def evaluate(self, rows: Sequence[bytes], is_wanted: Callable[[], bool]) -> Score:
        scores = []
        for each in self._passes(rows):
            if not is_wanted():
                raise PassCancelled
            scores.append(self._score(each))
        return _total(scores)

    def split(self, vector: torch.Tensor) -> list[torch.Tensor]:
        return split(vector, self.trainable.values())

    @abstractmethod
    def _rows_per_pass(self) -> int: ...

    @abstractmethod
    def _learn(
        self, rows: Sequence[bytes], scale: float, seed: int, statistics: torch.Tensor
    ) -> Score:
        """Run one microbatch, adding to the parameters' gradients and to `statistics`."""

    @abstractmethod
    def _score(self, rows: Sequence[bytes]) -> Score: ...

    def _passes(self, rows: Sequence[bytes]) -> list[Sequence[bytes]]:
        count = -(-len(rows) // self._rows_per_pass())
        if self._spec.microbatches and torch.is_grad_enabled():
            count = min(self._spec.microbatches, len(rows))
        return [rows[len(rows) * i // count : len(rows) * (i + 1) // count] for i in range(count)]


def _total(scores: Iterable[Score]) -> Score:
    return Score(*map(sum, zip(*scores, strict=True)))

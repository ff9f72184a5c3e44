"""The scheduler's trainable weights and optimizer, and the quantized copies that workers get."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, count, pairwise

import torch
from torch import nn

from hecopipe import codec
from hecopipe.codec import lattice, vectors
from hecopipe.codec.payload import MAX_VALUES
from hecopipe.core.errors import InputError
from hecopipe.gradcode.messages import PipelineResult, Spans, StageParts, WeightUpdate, WorkResult
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.coded.flat import accumulate_into
from hecopipe.training.coded.learner import Learner
from hecopipe.training.snapshot import Snapshot
from hecopipe.training.updates.optimizer import Optimizer

# Changing the lattice costs bits, so the old step stays while within this ratio of the new one.
_MAX_STEP_RATIO = 1.15
_EVALUATION_BITS = 4
_AVERAGED_ROWS = 256
_STATISTICS, _MEASURED = "(batch norm)", "(batch norm)/steps"


class WeightVersion:
    """A copy of the weights as workers see them, kept for as long as any worker has it."""

    _numbers = count()

    def __init__(self, weights: torch.Tensor, statistics: torch.Tensor, step: float) -> None:
        """Round the weights to a lattice of spacing `step`; 0 keeps them exact."""
        self._weights = lattice.snap(weights, step) if step else weights.clone()
        self._step, self._number = step, next(self._numbers)
        self._statistics = codec.encode(statistics, "fp32")
        self.checksum = lattice.checksum(self._weights)
        self._updates: dict[tuple[int | None, Spans | None], WeightUpdate] = {}

    def update_from(self, old: WeightVersion | None, spans: Spans | None = None) -> WeightUpdate:
        """Return the update for a worker that has `old`, or for one stage of it."""
        key = old._number if old and self._step else None, spans
        if key not in self._updates:
            base = old._select(spans) if old else None
            pieces = lattice.encode_move(base, self._select(spans), self._step)
            self._updates[key] = WeightUpdate(pieces, self.checksum_of(spans), self._statistics)
        return self._updates[key]

    def checksum_of(self, spans: Spans | None) -> int:
        return self.checksum if spans is None else lattice.checksum(self._select(spans))

    def moved_to(self, weights: torch.Tensor) -> torch.Tensor:
        return weights - self._weights

    def _select(self, spans: Spans | None) -> torch.Tensor:
        if spans is None:
            return self._weights
        return torch.cat([self._weights[start:end] for start, end in spans or [(0, 0)]])


class RunningStatistics:
    """Batch norm's running means and variances, which restart because the data is new."""

    def __init__(self, values: torch.Tensor, batch_size: int) -> None:
        self._values, self.steps = values, 0
        # They lag behind the weights, so they average no more rows than they need.
        self._weight = min(max(batch_size / _AVERAGED_ROWS, 0.1), 0.5)

    def follow(self, measured: torch.Tensor) -> None:
        # Exact decoding leaves rounding errors where no pass has measured.
        if (rows := measured[-1]) > 1e-2:
            self.steps += 1
            self._values.lerp_(measured[:-1] / rows, max(self._weight, 1 / self.steps))


class ParameterServer:
    """Applies workers' decoded gradients, and publishes the new weights as `version`."""

    def __init__(self, learner: Learner, spec: TrainSpec) -> None:
        """Take over the learner's trainable weights and statistics, but not its frozen weights."""
        self._weights, self.statistics = learner.weights, learner.statistics
        self.values = len(self._weights)
        if self.values > MAX_VALUES:  # in fp32, all that one message may hold
            raise InputError(
                f"{self.values:,} trained weights are over the {MAX_VALUES:,} that workers can "
                "send in each step: use LoRA, or --stages without --workers"
            )
        self._gradient = torch.zeros_like(self._weights)
        self.trained: dict[str, nn.Parameter] = learner.trainable
        self._optimizer = Optimizer(self.trained, spec)
        self._is_lossless = spec.codec == "fp32"
        self._lattice_step = 0.0
        self._running = RunningStatistics(self.statistics, spec.batch_size)
        self.version = WeightVersion(self._weights, self.statistics, 0.0)
        # The lattice's precision, and its noise as a share of the last step's power.
        self.bits, self.noise = 32.0, 0.0
        self._snapshot: Snapshot | None = None

    def spans_of(self, is_held: Callable[[str], bool]) -> Spans:
        """Return where the tensors that a stage holds are, in the order of their names."""
        edges = pairwise(accumulate((each.numel() for each in self.trained.values()), initial=0))
        spans = dict(zip(self.trained, edges, strict=True))
        return tuple(spans[name] for name in sorted(spans) if is_held(name))

    def snapshot(self, checkpoint: str) -> Snapshot:
        return self._snapshot_with(checkpoint, {})

    def _snapshot_with(self, checkpoint: str, tensors: dict[str, torch.Tensor]) -> Snapshot:
        tensors = self._optimizer.state_of(self.trained) | tensors
        if len(self.statistics):
            tensors |= {_STATISTICS: self.statistics, _MEASURED: torch.tensor(self._running.steps)}
        self._snapshot = Snapshot(checkpoint, tensors, lambda _: "all")
        return self._snapshot

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        state = dict(tensors)
        self._optimizer.restore(state.items())
        if len(self.statistics):
            self.statistics.copy_(state[_STATISTICS])
            self._running.steps = int(state[_MEASURED])
        self.version = WeightVersion(self._weights, self.statistics, 0.0)

    def step(self, weighted: Iterable[tuple[float, WorkResult]], lr: float, bits: float) -> float:
        """Step on the results' weighted sum, and return its norm. Skip it if that is not finite."""
        self._gradient.zero_()
        statistics = torch.zeros(len(self.statistics) + 1)
        for weight, result in weighted:
            if isinstance(result, PipelineResult):
                add_stages(self._gradient, result.stages, [weight] * len(result.stages))
                continue
            vectors.add_gradient(self._gradient, result.pieces, weight)
            measured = codec.decode(result.statistics, max_values=len(statistics))
            statistics.add_(measured, alpha=weight)
        accumulate_into(self._gradient, self.trained.values())
        norm = math.sqrt(self._optimizer.grad_square())
        if self._snapshot:
            self._snapshot.is_free.wait()
        if math.isfinite(norm):
            before = None if self._is_lossless else self._weights.clone()
            self._optimizer.step(lr, norm)
            self._running.follow(statistics)
            if before is not None:
                self._choose_lattice(before.sub_(self._weights), bits)
            self.version = WeightVersion(self._weights, self.statistics, self._lattice_step)
        return norm

    def refine_for_evaluation(self) -> None:
        """Publish the weights on a finer lattice, so that rounding does not skew an evaluation."""
        if self._lattice_step:
            step = lattice.finer(self._lattice_step, self._weights, _EVALUATION_BITS)
            self.version = WeightVersion(self._weights, self.statistics, step)

    def _choose_lattice(self, change: torch.Tensor, bits: float) -> None:
        step = lattice.step_for(change, self._weights, bits)
        if not step / _MAX_STEP_RATIO < self._lattice_step < step * _MAX_STEP_RATIO:
            self._lattice_step = step
        power = float(change.norm()) ** 2 / len(change)
        self.bits, self.noise = bits, self._lattice_step**2 / 12 / power if power else 0.0


def add_stages(total: torch.Tensor, stages: StageParts, weights: Sequence[float]) -> None:
    """Add each stage's vector in its places. Tied weights get one from either end."""
    for (spans, part), weight in zip(stages, weights, strict=True):
        if sizes := [end - start for start, end in spans]:
            vectors.add_gradient(own := torch.zeros(sum(sizes)), part.pieces, weight)
            for (start, end), share in zip(spans, own.split(sizes), strict=True):
                total[start:end] += share

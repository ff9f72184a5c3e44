"""One step's forward and backward passes on one node."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from hecopipe.core.seeds import derive_seed
from hecopipe.data.batches import slice_of
from hecopipe.model.executor import Activations, StageExecutor
from hecopipe.pipeline.messages import StepRequest
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Plan


class StepPasses:
    def __init__(self, executor: StageExecutor, plan: Plan, request: StepRequest) -> None:
        self._executor, self._plan, self._request = executor, plan, request
        self._kept: dict[tuple[int, int], Activations] = {}  # by segment and microbatch
        # By segment: the keys and values of a microbatch's slices so far.
        self._caches = defaultdict[int, Any](executor.cut.new_cache)
        self.loss_sum = 0.0

    def run(self, which: Pass, received: torch.Tensor | None) -> torch.Tensor | None:
        """Run a pass on what arrived for it, and return what the neighbouring segment needs."""
        if which.backward:
            return self._backward(which, received)
        request, activations = self._request, self._forward(which, received)
        scale = 1 / max(1, request.target_tokens)
        if request.trains:
            batch = request.microbatches[which.microbatch // self._plan.slices]
            self._executor.balance(activations, batch.lengths, batch.target_counts, scale)
            self._kept[which.segment, which.microbatch] = activations
        if which.segment < self._plan.last_segment(which.microbatch):
            return activations.output.detach()
        part = slice_of(request.microbatches, which.microbatch, self._plan.slices)
        self.loss_sum += self._executor.loss(
            activations, part.targets, scale if request.trains else None
        )
        return None

    def _forward(self, which: Pass, inputs: torch.Tensor | None) -> Activations:
        executor, request, slices = self._executor, self._request, self._plan.slices
        if inputs is None:
            part = slice_of(request.microbatches, which.microbatch, slices)
            inputs = torch.tensor(part.inputs[:, part.start :], device=executor.device)
        cache = self._caches[which.segment] if slices > 1 else None
        if (which.microbatch + 1) % slices == 0:
            self._caches.pop(which.segment, None)
        seed = derive_seed(executor.spec.seed, "dropout", request.step, which.microbatch)
        segment = self._plan.segments[which.segment]
        return executor.forward(
            segment, inputs, trains=request.trains, dropout_seed=seed, kv_cache=cache
        )

    def _backward(self, which: Pass, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return self._executor.backward(self._kept.pop((which.segment, which.microbatch)), gradient)

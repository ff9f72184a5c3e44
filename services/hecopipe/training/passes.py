"""One step's passes on one node: decoding what arrives, computing, and encoding the result."""

from __future__ import annotations

from dataclasses import replace

import torch

from hecopipe.core.seeds import derive_seed
from hecopipe.model.executor import Activations, StageExecutor
from hecopipe.pipeline.messages import StepRequest, TensorMessage
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Flow, Plan
from hecopipe.training.flow_codec import FlowCodec
from hecopipe.training.noise import NoiseMeter


class StepPasses:
    def __init__(
        self, executor: StageExecutor, plan: Plan, request: StepRequest, codec: FlowCodec
    ) -> None:
        self._executor, self._plan, self._request, self._codec = executor, plan, request, codec
        self._kept: dict[tuple[int, int], Activations] = {}  # by segment and microbatch
        self.loss_sum, self.noise = 0.0, NoiseMeter(request)

    def run(self, which: Pass, payload: bytes | None) -> TensorMessage | None:
        """Run a pass on what arrived for it, and return what the neighbouring segment needs."""
        request, backward = self._request, which.backward
        inflow = Flow(which.segment if backward else which.segment - 1, backward)
        received = None if payload is None else self._codec.decode(payload, inflow)
        result = (self._backward if backward else self._forward)(which, received)
        if result is None:
            return None
        neighbour = which.segment + (-1 if backward else 1)
        blank = TensorMessage(request.index, neighbour, which.microbatch, backward, b"")
        if not request.trains:
            return replace(blank, payload=self._codec.encode_for_evaluation(result))
        seed = derive_seed(self._executor.spec.seed, "dither", request.step, *which)
        encoded, bits = self._codec.encode(result, blank.flow, seed)
        message = replace(blank, payload=encoded)
        self.noise.on_encoded(result, message, bits)
        return message

    def _forward(self, which: Pass, inputs: torch.Tensor | None) -> torch.Tensor | None:
        executor, request = self._executor, self._request
        segment, batch = self._plan.segments[which.segment], request.microbatches[which.microbatch]
        if inputs is None:
            inputs = torch.tensor(batch.inputs, device=executor.device).view(batch.rows, -1)
        seed = derive_seed(executor.spec.seed, "dropout", request.step, which.microbatch)
        activations = executor.forward(segment, inputs, trains=request.trains, dropout_seed=seed)
        if request.trains:
            self._kept[which.segment, which.microbatch] = activations
        if not segment.head:
            return activations.output
        scale = 1 / max(1, request.target_tokens) if request.trains else None
        self.loss_sum += executor.loss(activations, batch.targets, scale)
        return None

    def _backward(self, which: Pass, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            self.noise.on_gradient(which, gradient)
        return self._executor.backward(self._kept.pop((which.segment, which.microbatch)), gradient)

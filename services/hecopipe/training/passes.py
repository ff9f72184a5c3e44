"""One round's forward and backward passes on one node: payloads in, payloads out."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from hecopipe import codec
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.model.loss import head_loss
from hecopipe.pipeline.messages import Round, Tensor
from hecopipe.pipeline.order import Pass
from hecopipe.plan import Flow, Plan
from hecopipe.seeds import derive_seed
from hecopipe.spec import TrainSpec
from hecopipe.training.noise import NoiseMeter

# Held-out loss describes the model, not the codec: at this rate they agree to about 1e-4 nats.
_EVALUATION_BITS = 8.0


class RoundPasses:
    def __init__(
        self,
        model: CutModel,
        plan: Plan,
        spec: TrainSpec,
        device: torch.device,
        work: Round,
        advised_bits: Mapping[Flow, float],
    ) -> None:
        self._model, self._plan, self._spec, self._device = model, plan, spec, device
        self._round, self._advised_bits = work, advised_bits
        trains = work.trains
        self._precision = (
            Precision.for_training(device, spec) if trains else Precision(device, False)
        )
        # By (segment, microbatch): the input and output that the backward pass will need.
        self._graphs: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._loss_gradients: dict[int, torch.Tensor] = {}
        self.loss_sum, self.noise = 0.0, NoiseMeter(work)

    def run(self, which: Pass, payload: bytes | None) -> Tensor | None:
        """Run a pass on what arrived for it, and return what the neighbour needs."""
        received = None if payload is None else codec.decode(payload, self._device)
        with torch.set_grad_enabled(self._round.trains):
            result = (self._backward if which.backward else self._forward)(which, received)
        if result is None:
            return None
        neighbour = which.segment + (-1 if which.backward else 1)
        encoded = self._encode(result, which)
        message = Tensor(self._round.index, neighbour, which.microbatch, which.backward, encoded)
        if self._round.trains:
            self.noise.on_encoded(result, message)
        return message

    def _forward(self, which: Pass, received: torch.Tensor | None) -> torch.Tensor | None:
        segment, work = self._plan.segments[which.segment], self._round
        batch = work.microbatches[which.microbatch]
        if received is None:
            inputs = torch.tensor(batch.inputs, device=self._device).view(batch.rows, -1)
        else:
            inputs = received.requires_grad_(work.trains)
        dropout_seed = None
        if self._spec.lora_dropout:
            self._set_dropout(work.trains)
            dropout_seed = derive_seed(self._spec.seed, "dropout", work.step, which.microbatch)
        with self._precision():
            output = self._model.hidden(inputs, segment.start, segment.end, dropout_seed)
        if work.trains:
            self._graphs[which.segment, which.microbatch] = inputs, output
        if not segment.head:
            return output
        targets = torch.tensor(batch.targets, device=self._device)
        scale = 1 / max(1, work.target_tokens) if work.trains else None
        loss, gradient = head_loss(self._model, output, targets, self._precision, scale)
        self.loss_sum += loss
        if gradient is not None:
            self._loss_gradients[which.microbatch] = gradient
        return None

    def _backward(self, which: Pass, received: torch.Tensor | None) -> torch.Tensor | None:
        inputs, output = self._graphs.pop((which.segment, which.microbatch))
        gradient = self._loss_gradients.pop(which.microbatch) if received is None else received
        if received is not None:
            self.noise.on_gradient(which, received)
        if output.requires_grad:  # not so for a frozen embedding alone
            output.backward(gradient.to(output.dtype))
        return inputs.grad

    def _encode(self, tensor: torch.Tensor, which: Pass) -> bytes:
        spec, work = self._spec, self._round
        if not work.trains:
            exact = spec.codec == "fp32"
            return codec.encode(tensor, "fp32" if exact else "adaptive", bits=_EVALUATION_BITS)
        flow = Flow(which.segment - which.backward, which.backward)
        bits = self._advised_bits.get(flow) or spec.target_bits(backward=which.backward)
        seed = derive_seed(spec.seed, "dither", work.step, *which) if which.backward else None
        return codec.encode(tensor, spec.codec, bits=bits, dither_seed=seed)

    def _set_dropout(self, on: bool) -> None:
        for path, module in self._model.model.named_modules():
            if path.endswith(".lora_dropout"):
                module.train(on)

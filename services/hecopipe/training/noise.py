"""What a node encodes in a training round, and what the rounding does to this model.

To second order, independent errors of variance v in the activations add v/2 times the trace of the
loss's Hessian. For a log-likelihood that trace is near the gradient's squared norm, summed over
targets (the Fisher information). The gradient comes back anyway, so measuring costs one norm.
"""

from __future__ import annotations

import torch

from hecopipe import codec
from hecopipe.pipeline.messages import CodecStats, StepRequest, TensorMessage
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Flow


class NoiseMeter:
    def __init__(self, work: StepRequest) -> None:
        self._round = work
        self._coded: dict[Flow, CodecStats] = {}
        self._variances: dict[tuple[int, int], float] = {}  # by (cut, microbatch)

    @property
    def coded(self) -> tuple[CodecStats, ...]:
        return tuple(self._coded.values())

    def on_encoded(self, values: torch.Tensor, message: TensorMessage, bits: float) -> None:
        variance, share = codec.noise_variance(message.payload), 0.0
        if not message.backward:
            self._variances[message.flow.cut, message.microbatch] = variance
        elif variance and (power := _square(values)):
            share = variance * values.numel() / power / len(self._round.microbatches)
        count = values.numel()
        self._add(CodecStats(*message.flow, count, len(message.payload), share, count * 4.0**-bits))

    def on_gradient(self, which: Pass, gradient: torch.Tensor) -> None:
        """The gradient, of the mean loss, for activations that this node sent."""
        if variance := self._variances.pop((which.segment, which.microbatch)):
            nats = variance / 2 * _square(gradient) * self._round.target_tokens
            self._add(CodecStats(which.segment, False, noise=nats))

    def _add(self, coded: CodecStats) -> None:
        self._coded[coded.flow] = self._coded.get(coded.flow, CodecStats(*coded.flow)) + coded


def _square(tensor: torch.Tensor) -> float:
    return float(tensor.float().norm()) ** 2

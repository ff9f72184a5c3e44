"""Statistics of what a node encodes in a step, and the loss that quantization noise adds.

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
    """Sums one step's payload sizes and quantization noise for each flow that a node sends."""

    def __init__(self, request: StepRequest) -> None:
        self._request = request
        self._stats: dict[Flow, CodecStats] = {}
        self._variances: dict[tuple[int, int], float] = {}  # by (cut, microbatch)

    @property
    def coded(self) -> tuple[CodecStats, ...]:
        return tuple(self._stats.values())

    def on_encoded(self, values: torch.Tensor, message: TensorMessage, bits: float) -> None:
        variance, share = codec.noise_variance(message.payload), 0.0
        if not message.backward:
            self._variances[message.flow.cut, message.microbatch] = variance
        elif variance and (power := _square(values)):
            share = variance * values.numel() / power / len(self._request.microbatches)
        count = values.numel()
        self._add(CodecStats(*message.flow, count, len(message.payload), share, count * 4.0**-bits))

    def on_gradient(self, which: Pass, gradient: torch.Tensor) -> None:
        """Estimate the loss added by quantizing sent activations, from the mean loss's gradient."""
        if variance := self._variances.pop((which.segment, which.microbatch)):
            nats = variance / 2 * _square(gradient) * self._request.target_tokens
            self._add(CodecStats(which.segment, False, noise=nats))

    def _add(self, stats: CodecStats) -> None:
        self._stats[stats.flow] = self._stats.get(stats.flow, CodecStats(*stats.flow)) + stats


def _square(tensor: torch.Tensor) -> float:
    return float(tensor.float().norm()) ** 2

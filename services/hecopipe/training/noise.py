"""Statistics of what a node encodes in a step, and the loss that quantization noise adds.

To second order, an error e in the activations adds e'He / 2, where H is the loss's Hessian. For a
log-likelihood H is near the sum over tokens of gg', where g is the gradient (the Fisher
information). The gradient comes back anyway, so measuring costs one dot product for each token.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from hecopipe import codec
from hecopipe.codec.flows import NoisyGradient
from hecopipe.pipeline.messages import CodecStats
from hecopipe.pipeline.schedule import Pass
from hecopipe.schema.plan import Flow
from hecopipe.training.flow_codec import Encoded

# Taking out the gradient's own noise leaves a rough estimate, so at least this share is kept.
_MIN_SIGNAL_SHARE = 0.15


class NoiseMeter:
    """Sums one step's payload sizes and quantization noise for each flow that a node sends."""

    def __init__(self, target_tokens: int) -> None:
        self._target_tokens = target_tokens
        self._stats: dict[Flow, CodecStats] = {}
        self._errors: dict[tuple[int, int], torch.Tensor] = {}  # by (cut, microbatch)

    @property
    def coded(self) -> tuple[CodecStats, ...]:
        """The statistics. A gradient's noise is the mean over its values, and so over tensors."""
        return tuple(
            replace(each, noise=each.noise / each.values) if each.backward else each
            for each in self._stats.values()
        )

    def on_encoded(self, values: torch.Tensor, to: Pass, encoded: Encoded) -> None:
        count, noise = values.numel(), 0.0
        if encoded.error is not None:
            self._errors[to.inflow.cut, to.microbatch] = encoded.error
        elif to.backward and (variance := codec.noise_variance(encoded.payload)):
            power = float(values.float().norm()) ** 2
            noise = count * variance * count / power if power else 0.0
        size, coarseness = len(encoded.payload), count * 4.0**-encoded.bits
        self._add(CodecStats(*to.inflow, count, size, noise, coarseness))

    def on_gradient(self, which: Pass, gradient: NoisyGradient) -> None:
        """Estimate the loss added by quantizing sent activations, from the mean loss's gradient."""
        if (error := self._errors.pop((which.segment, which.microbatch), None)) is not None:
            seen = float(torch.linalg.vecdot(gradient.values.view_as(error), error).square().sum())
            noise = float((gradient.variances * error.square().sum(dim=1)).sum())
            nats = max(seen - noise, _MIN_SIGNAL_SHARE * seen) / 2 * self._target_tokens
            self._add(CodecStats(which.segment, False, noise=nats))

    def _add(self, stats: CodecStats) -> None:
        self._stats[stats.flow] = self._stats.get(stats.flow, CodecStats(*stats.flow)) + stats

"""Gradient exchange that keeps the first and last node's copies of tied embeddings equal."""

from __future__ import annotations

import torch
from torch import nn

from hecopipe import codec
from hecopipe.pipeline.messages import TiedGradient
from hecopipe.schema.spec import TrainSpec

# Rounding then adds about half a percent to each row's power.
_BITS = 4.0


def share_gradient(parameter: nn.Parameter, spec: TrainSpec, seed: int) -> tuple[bytes, bytes]:
    """Encode this copy's gradient, and keep only what the other copy will see of it, so that both
    add the same two tensors. Return a TiedGradient's payload and row scales."""
    gradient = parameter.grad
    assert gradient is not None
    if spec.codec == "adaptive" and gradient.ndim == 2:
        # Scale by row: one quantization step for the whole matrix would drown rare tokens, whose
        # small gradients Adam scales up. And most rows of an embedding's gradient are zero.
        scales = gradient.norm(dim=1).bfloat16().float()
        rows = gradient[scales != 0] / scales[scales != 0].unsqueeze(1)
        payload = codec.encode(rows, "adaptive", bits=_BITS, dither_seed=seed)
        encoded = payload, codec.encode(scales, "bf16")
    else:
        encoded = codec.encode(gradient, "fp32" if spec.codec == "fp32" else "bf16"), b""
    parameter.grad = _decode(parameter, *encoded)
    return encoded


@torch.no_grad()
def add_gradient(parameter: nn.Parameter, message: TiedGradient) -> None:
    assert parameter.grad is not None
    parameter.grad += _decode(parameter, message.payload, message.row_scales)


def _decode(parameter: nn.Parameter, payload: bytes, row_scales: bytes) -> torch.Tensor:
    values = codec.decode(payload, parameter.device, parameter.numel())
    if not row_scales:
        return values
    scales = codec.decode(row_scales, parameter.device, len(parameter))
    gradient = torch.zeros_like(parameter)
    gradient[scales != 0] = values * scales[scales != 0].unsqueeze(1)
    return gradient

"""Keeping two copies of trained, tied embeddings the same, on the first node and the last."""

from __future__ import annotations

import torch
from torch import nn

from hecopipe import codec
from hecopipe.spec import TrainSpec


def share_gradient(parameter: nn.Parameter, spec: TrainSpec) -> bytes:
    """Encode this copy's gradient, and keep only what the other copy will see of it.

    Both then add the same two tensors. bf16 keeps each value's relative precision; one step for
    the whole matrix would drown the rare tokens, whose small gradients Adam scales up.
    """
    assert parameter.grad is not None
    payload = codec.encode(parameter.grad, "fp32" if spec.codec == "fp32" else "bf16")
    parameter.grad = codec.decode(payload, parameter.device)
    return payload


@torch.no_grad()
def add_gradient(parameter: nn.Parameter, payload: bytes) -> None:
    assert parameter.grad is not None
    parameter.grad += codec.decode(payload, parameter.device, parameter.numel())

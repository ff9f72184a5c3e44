"""The head and the loss, a chunk of tokens at a time: logits are a stage's largest tensor."""

from __future__ import annotations

import torch
from torch.nn.functional import cross_entropy

from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.schema.plan import LOGITS_PER_CHUNK


def head_loss(
    model: CutModel,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    precision: Precision,
    gradient_scale: float | None,
) -> tuple[float, torch.Tensor | None]:
    """Return the loss summed over non-negative targets, and the gradient for `hidden`.

    The gradient is of `gradient_scale` times the loss, and also accumulates in the head's
    parameters. Without a scale it is None.
    """
    flat, targets = hidden.detach().flatten(0, 1), targets.flatten()
    gradient = None if gradient_scale is None else torch.zeros_like(flat)
    total = torch.zeros((), dtype=torch.float64, device=flat.device)
    positions = (targets >= 0).nonzero().squeeze(1)
    chunk_tokens = max(1, LOGITS_PER_CHUNK // model.model.config.vocab_size)
    chunks = positions.chunk(-(-len(positions) // chunk_tokens)) if len(positions) else ()
    for chunk in chunks:
        inputs = flat[chunk].requires_grad_(gradient is not None)
        with precision():
            logits = model.logits(inputs)
        loss = cross_entropy(logits.float(), targets[chunk], reduction="sum")
        del logits
        total += loss.detach()
        if gradient is not None and gradient_scale is not None:
            (loss * gradient_scale).backward()
            assert inputs.grad is not None
            gradient[chunk] = inputs.grad
    return float(total), None if gradient is None else gradient.view_as(hidden)

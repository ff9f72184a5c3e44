"""The head and the loss, a part of the logits at a time: they are a stage's largest tensor."""

from __future__ import annotations

import math

import torch
from torch.nn.functional import cross_entropy

from hecopipe.model.compact import rows_of
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.model.structure import TOKEN_ROWS
from hecopipe.schema.plan import LOGITS_PER_CHUNK

# On a CPU, a tile of the head's weight stays in the cache between its two products.
_CPU_TILE_VALUES = 1 << 21
# Below this a probability is nothing in fp32, and further below, arithmetic on it is very slow.
_MIN_LOG_SHARE = -60.0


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
    losses = []
    positions, weight = (targets >= 0).nonzero().squeeze(1), _frozen_plain_head(model)
    chunk_tokens = max(1, LOGITS_PER_CHUNK // model.model.config.get_text_config().vocab_size)
    count = -(-len(positions) // chunk_tokens) if weight is None else 1
    for chunk in positions.chunk(count) if len(positions) else ():
        inputs = flat[chunk].requires_grad_(gradient is not None)
        with precision():
            if weight is None:
                loss = cross_entropy(model.logits(inputs).float(), targets[chunk], reduction="sum")
            else:
                loss = _tiled_loss(model.head_inputs(inputs).float(), weight, targets[chunk])
        losses.append(loss.detach())
        if gradient is not None and gradient_scale is not None:
            (loss * gradient_scale).backward()
            assert inputs.grad is not None
            gradient[chunk] = inputs.grad
    return math.fsum(map(float, losses)), None if gradient is None else gradient.view_as(hidden)


def _frozen_plain_head(model: CutModel) -> torch.Tensor | None:
    structure, module = model.structure, model.model.get_submodule
    if not structure.has_plain_head or hasattr(module(structure.head_owner), TOKEN_ROWS):
        return None
    weight: torch.Tensor = module(structure.head_path).weight
    return None if weight.requires_grad else weight


def _tiled_loss(inputs: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the summed loss, and find its gradient in the same single pass over the vocabulary.

    The gradient is the mean of the head's rows under the softmax, less the target's row. An online
    softmax gives that mean a tile of rows at a time, as in FlashAttention.
    """
    (tokens, width), states = inputs.shape, inputs.detach()
    tile_values = _CPU_TILE_VALUES if inputs.is_cpu else LOGITS_PER_CHUNK
    tile = max(64, tile_values // max(tokens, width))
    peak, sums = states.new_full((tokens,), -math.inf), states.new_zeros(tokens)
    chosen, means = states.new_zeros(tokens), torch.zeros_like(states)
    for start in range(0, len(weight), tile):
        rows = rows_of(weight, slice(start, start + tile))
        logits = (rows @ states.T).float()
        # A later tile overwrites this for the targets that it holds.
        picked = logits.gather(0, (targets - start).clamp_(0, len(rows) - 1).unsqueeze(0))[0]
        chosen = torch.where(targets >= start, picked, chosen)
        old_peak, peak = peak, torch.maximum(peak, logits.amax(dim=0))
        shares, kept = logits.sub_(peak).clamp_min_(_MIN_LOG_SHARE).exp_(), (old_peak - peak).exp_()
        sums = sums * kept + shares.sum(dim=0)
        if inputs.requires_grad:
            means.mul_(kept.unsqueeze(1)).add_(shares.T @ rows)
    loss = (peak - chosen + sums.log()).sum()
    if not inputs.requires_grad:
        return loss
    gradient = means.div_(sums.unsqueeze(1)).sub_(rows_of(weight, targets))
    return loss + ((inputs - states) * gradient).sum()  # adds zero, and that gradient

"""Trainable tensors as one flat vector: setting it, and encoding sums of its gradients."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from hecopipe.codec import lattice, vectors
from hecopipe.core.errors import PeerError
from hecopipe.gradcode.messages import Term, WeightUpdate
from hecopipe.schema.spec import UNCODED_BITS, TrainSpec


def flatten(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Move the tensors into one flat vector, one at a time, and leave each as a view of it."""
    tensors = list(tensors)
    if not tensors:
        return torch.zeros(0)
    vector = torch.empty(sum(each.numel() for each in tensors), device=tensors[0].device)
    for each, share in zip(tensors, split(vector, tensors), strict=True):
        each.data = share.copy_(each.data)
    return vector


def trainable_in_order(model: nn.Module) -> list[nn.Parameter]:
    """Return a stage's trainable tensors in the order of their names, as the scheduler has them."""
    named = dict(model.named_parameters())
    return [named[name] for name in sorted(named) if named[name].requires_grad]


def split(vector: torch.Tensor, tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    """Split a flat vector into views shaped like the tensors."""
    shares = vector.split([each.numel() for each in tensors]) if tensors else ()
    return [share.view_as(each) for share, each in zip(shares, tensors, strict=True)]


def accumulate_into(vector: torch.Tensor | None, tensors: Collection[torch.Tensor]) -> None:
    """Make backward passes add the tensors' gradients to `vector`, or with None let go of it."""
    shares = [None] * len(tensors) if vector is None else split(vector, tensors)
    for each, share in zip(tensors, shares, strict=True):
        each.grad = share


def apply_update(weights: torch.Tensor, update: WeightUpdate) -> None:
    lattice.apply_move(weights, update.pieces)
    if lattice.checksum(weights) != update.checksum:
        raise PeerError("this worker's weights differ from the scheduler's after an update")


def weighted_sum(terms: Sequence[Term], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first, *others = terms
    if not others and first.coefficient == 1:
        return tensors[0]
    total = tensors[0] * first.coefficient
    for term, tensor in zip(others, tensors[1:], strict=True):
        total.add_(tensor, alpha=term.coefficient)
    return total


def encode_sum(
    total: torch.Tensor, spec: TrainSpec, bits: float, seed: int
) -> tuple[tuple[bytes, ...], float]:
    """Return the payloads of a sum of gradients, and the noise that encoding has added."""
    name = "bf16" if spec.adapts and bits == UNCODED_BITS else spec.codec
    return vectors.encode_gradient(total, name, bits, seed)


def shrinkage(noise: float) -> float:
    """Return the factor that gives a noisy change the least error, so that feedback is stable."""
    return 1 / (1 + noise)

"""Running one stage's passes, for pipelines, workers and serving alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from transformers import PreTrainedConfig

from hecopipe.model.balancing import Balancing
from hecopipe.model.compact import stored_bytes
from hecopipe.model.cut import CutModel
from hecopipe.model.device import Precision
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import add_lora, set_dropout
from hecopipe.model.loss import head_loss
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Segment
from hecopipe.schema.spec import TrainSpec


@dataclass
class Activations:
    """The tensors that a forward pass keeps for its backward pass."""

    inputs: torch.Tensor
    output: torch.Tensor
    loss_gradient: torch.Tensor | None = None  # for `output`, once the head has run
    # Keys and values, each with the detached copy in which later slices leave its gradient.
    cached: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    router_logits: list[torch.Tensor] = field(default_factory=list)
    balancing_loss: torch.Tensor | None = None


class StageExecutor:
    """Holds some or all of a language model's layers. It neither sends nor updates anything."""

    def __init__(self, cut: CutModel, spec: TrainSpec, device: torch.device) -> None:
        self.cut, self.model, self.spec, self.device = cut, cut.model, spec, device
        self.weight_bytes: int = sum(map(stored_bytes, self.model.parameters()))
        self._training_precision = Precision.for_training(device, spec)
        self._fp32 = Precision(device, bf16=False)  # for evaluation and generation
        self._balancing = Balancing(self.model)

    @classmethod
    def load(
        cls,
        folder: Path | None,
        config: PreTrainedConfig,
        structure: ModelStructure,
        segments: Sequence[Segment],
        spec: TrainSpec,
        device: torch.device,
        *,
        recompute: bool = False,
    ) -> StageExecutor:
        """Load these segments for training. Without a `folder` their weights are made up."""
        model = load_segments(folder, config, structure, segments, device, spec.frozen)
        if not spec.full:
            add_lora(model, structure, spec)
        return cls(CutModel(model, structure, recomputes=recompute), spec, device)

    def forward(
        self,
        segment: Segment,
        inputs: torch.Tensor,
        *,
        trains: bool = False,
        dropout_seed: int = 0,
        kv_cache: Any = None,
    ) -> Activations:
        """Run a segment's blocks on token ids, or on the previous segment's output."""
        if inputs.is_floating_point():
            inputs.requires_grad_(trains)
        if self.spec.lora_dropout:
            set_dropout(self.model, on=trains)
        seed = dropout_seed if self.spec.lora_dropout else None
        precision = self._training_precision if trains else self._fp32
        with torch.set_grad_enabled(trains), precision(), self._balancing.recording() as logits:
            output = self.cut.hidden(inputs, segment.start, segment.end, seed, kv_cache)
        cached = _detach(kv_cache, segment) if trains and kv_cache is not None else []
        return Activations(inputs, output, cached=cached, router_logits=logits)

    def balance(
        self, activations: Activations, lengths: Sequence[int], targets: Sequence[int], scale: float
    ) -> None:
        """Add a mixture's balancing loss, given each row's length and its count of targets."""
        logits = activations.router_logits
        if self.spec.trains_experts and any(each.requires_grad for each in logits):
            weights = [count * scale for count in targets]
            activations.balancing_loss = self._balancing.loss(logits, lengths, weights)

    def loss(self, activations: Activations, targets: ArrayLike, scale: float | None) -> float:
        """Return the summed loss. With a `scale`, also backpropagate it through the head."""
        trains, wanted = scale is not None, torch.tensor(targets, device=self.device)
        precision = self._training_precision if trains else self._fp32
        with torch.set_grad_enabled(trains):
            loss, gradient = head_loss(self.cut, activations.output, wanted, precision, scale)
        activations.loss_gradient = gradient
        return loss

    def backward(
        self, activations: Activations, gradient: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Backpropagate `gradient`, or else the loss's, and return the inputs' gradient."""
        output = activations.output
        gradient = activations.loss_gradient if gradient is None else gradient
        assert gradient is not None
        if output.requires_grad:  # not so for a frozen embedding alone
            later = [
                (each, copy.grad) for each, copy in activations.cached if copy.grad is not None
            ]
            if (balancing := activations.balancing_loss) is not None:
                later.append((balancing, torch.ones_like(balancing)))
            roots, gradients = zip((output, gradient.to(output.dtype)), *later, strict=True)
            torch.autograd.backward(roots, gradients)
        return activations.inputs.grad


def _detach(kv_cache: Any, segment: Segment) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Cut the cache off from the slice that filled it, so that each slice has its own graph."""
    pairs = []
    for layer in kv_cache.layers[segment.start : segment.end]:
        for name in ("keys", "values"):
            if (tensor := getattr(layer, name)).requires_grad:
                setattr(layer, name, copy := tensor.detach().requires_grad_())
                pairs.append((tensor, copy))
    return pairs

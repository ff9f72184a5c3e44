"""Two versions of the trained weights, so that a step can start before the last one has ended.

As in PipeDream-2BW, a step's gradient is taken before the previous step's update is known. That
update is mostly AdamW's momentum, though, so the step computes on a prediction of its result. Which
version a step uses does not depend on timing, so neither does the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from hecopipe.training.updates.optimizer import Optimizer

_NEXT = "/next"  # ends a checkpoint's keys for the weights that the next step computes on


class WeightVersions:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        names = {parameter: name for name, parameter in optimizer.parameters.items()}
        self._places = [
            (module, attribute, names[parameter])
            for module in model.modules()
            for attribute, parameter in module.named_parameters(recurse=False)
            if parameter in names
        ]
        # For the oldest step that has not ended, and for the one after it.
        self._versions = [
            {name: nn.Parameter(each.detach().clone()) for each, name in names.items()}
            for _ in range(2)
        ]
        self._installed = optimizer.parameters

    def install(self, ahead: int | None) -> None:
        """Make the model compute for the oldest step (0), the next (1), or evaluation (None)."""
        wanted = self._optimizer.parameters if ahead is None else self._versions[ahead]
        if wanted is not self._installed:
            for module, attribute, name in self._places:
                setattr(module, attribute, wanted[name])
            self._installed = wanted

    def predict_next(self, lr: float) -> None:
        """Make the next step's version, given the oldest step's learning rate."""
        self._optimizer.predict(self._versions[1], lr)

    def hand_over_gradients(self) -> None:
        for name, version in self._versions[0].items():
            self._optimizer.parameters[name].grad, version.grad = version.grad, None

    def end_step(self) -> None:
        self._versions.reverse()

    def state_of(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        return {name + _NEXT: self._versions[0][name] for name in names}

    def restoring(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Pass on a checkpoint's tensors, and take the next step's version from them.

        If the checkpoint is of a synchronous run, that step computes on the weights themselves.
        """
        has_own: set[str] = set()
        for key, tensor in tensors:
            yield key, tensor  # first, since the optimizer checks its shape
            name = key.removesuffix(_NEXT)
            if name in self._versions[0] and name not in has_own:
                self._versions[0][name].data.copy_(tensor)
                has_own.update([name] if key != name else [])

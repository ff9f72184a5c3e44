"""AdamW over some or all of the parameters, clipped by the whole model's norm."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

import torch
from torch import nn

from hecopipe.core.errors import HecopipeError
from hecopipe.schema.spec import TrainSpec

_ADAMW_STATE = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], spec: TrainSpec) -> None:
        self.parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._clip_norm = spec.clip_norm
        matrices = [p for p in self.parameters.values() if p.ndim > 1]
        vectors = [p for p in self.parameters.values() if p.ndim <= 1]
        self._adamw = torch.optim.AdamW(
            [
                {"params": matrices, "weight_decay": spec.weight_decay},
                {"params": vectors, "weight_decay": 0.0},
            ],
            betas=(spec.beta, 0.999),
            fused=True,
        )

    def grad_square(self, leave_out: Container[str] = ()) -> float:
        """Return the squared norm of the gradients, without the parameters in `leave_out`."""
        gradients = (p.grad for name, p in self.parameters.items() if name not in leave_out)
        norms = [each.norm() for each in gradients if each is not None]
        return float(torch.stack(norms).cpu().double().square().sum()) if norms else 0.0

    def step(self, lr: float, grad_norm: float) -> None:
        if self._clip_norm and grad_norm > self._clip_norm:
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(self._clip_norm / (grad_norm + 1e-6))
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self.discard_gradients()

    @torch.no_grad()
    def predict(self, into: Mapping[str, torch.Tensor], lr: float) -> None:
        """Write the weights as the next step would leave them, if it repeated the last update."""
        (beta1, beta2), eps = self._adamw.defaults["betas"], self._adamw.defaults["eps"]
        for name, parameter in self.parameters.items():
            into[name].copy_(parameter)
            if state := self._adamw.state.get(parameter):
                scale = (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt_().add_(eps)
                into[name].addcdiv_(
                    state["exp_avg"], scale.mul_(1 - beta1 ** state["step"]), value=-lr
                )

    def state_of(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Return each parameter under its name, and AdamW's tensors for it under `name/what`."""
        tensors: dict[str, torch.Tensor] = {}
        for name in names:
            parameter = tensors[name] = self.parameters[name]
            for what, tensor in self._adamw.state.get(parameter, {}).items():
                tensors[f"{name}/{what}"] = tensor
        return tensors

    def restore(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Load tensors keyed as by `state_of`, skipping those of other parameters."""
        missing = set(self.parameters)
        for key, tensor in tensors:
            name, _, what = key.partition("/")
            if (parameter := self.parameters.get(name)) is None:
                continue
            # The fused step would read past the end of a moment that is too small.
            shape = () if what == "step" else parameter.shape
            if (tensor.shape, tensor.dtype) != (shape, parameter.dtype):
                raise HecopipeError(f"the checkpoint's {key} does not fit the model")
            if what in _ADAMW_STATE:
                self._adamw.state[parameter][what] = tensor.to(parameter.device, copy=True)
            elif not what:
                parameter.data.copy_(tensor)
                missing.discard(name)
        if missing:
            raise HecopipeError(f"the checkpoint lacks {min(missing)}: train without --resume")

    def discard_gradients(self) -> None:
        self._adamw.zero_grad()

"""A faster form of the tanh GELU that GPT-2 and Gemma use."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

_SLOW_FORMS = tuple(type(ACT2FN[name]) for name in ("gelu_new", "gelu_pytorch_tanh"))
# The function is x sigmoid(_LINEAR x + _CUBIC x^3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class TanhGelu(nn.Module):
    """Uses a sigmoid on a CPU, where torch's kernel spends most of its time in tanh."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not inputs.is_cpu or inputs.dtype != torch.float32:
            return nn.functional.gelu(inputs, approximate="tanh")
        outputs: torch.Tensor = _BySigmoid.apply(inputs)  # type: ignore[no-untyped-call]
        return outputs


def replace_gelus(model: nn.Module) -> None:
    for path, module in list(model.named_modules()):
        if isinstance(module, _SLOW_FORMS):
            model.set_submodule(path, TanhGelu())


class _BySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inputs)
        return _cubic(inputs, _CUBIC).sigmoid_().mul_(inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        (inputs,) = context.saved_tensors
        gate, slope = _cubic(inputs, _CUBIC).sigmoid_(), _cubic(inputs, 3 * _CUBIC)
        return slope.addcmul_(slope, gate, value=-1).add_(1).mul_(gate).mul_(gradient)


def _cubic(inputs: torch.Tensor, factor: float) -> torch.Tensor:
    return torch.addcmul(inputs.new_tensor(_LINEAR), inputs, inputs, value=factor).mul_(inputs)

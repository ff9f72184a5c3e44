"""LoRA on a mixture's fused experts, whose weights are stacks with a matrix for each expert.

PEFT would add each adapter to its whole stack in fp32, and keep that sum for the backward pass.
Here the stacks stay compact. The adapters have PEFT's layout, so PEFT loads the export.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

_ADAPTERS = "adapters"
_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class ExpertAdapter(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self._experts, self.scale = experts, scale
        self.lora_A = nn.ModuleDict({"default": nn.Linear(inputs, experts * rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank * experts, outputs, bias=False)})

    def factors(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        down: Any = self.lora_A["default"].weight
        up: Any = self.lora_B["default"].weight
        downs = down.unflatten(0, (self._experts, -1)).unbind(0)
        return list(zip(downs, up.unflatten(1, (-1, self._experts)).unbind(2), strict=True))


def expert_weights(module: nn.Module) -> list[str]:
    """Return the names of a module's stacks, if it is transformers' module of fused experts."""
    is_fused = hasattr(module, "has_gate") and hasattr(module, "is_transposed")
    return [name for name in _PROJECTIONS if is_fused and name in module._parameters]


def fused_experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield each module of fused experts whose weights are loaded, with its path."""
    return ((path, each) for path, each in list(model.named_modules()) if expert_weights(each))


def count_expert_adapters(model: nn.Module) -> int:
    """Return how many values the experts' adapters have, for each unit of rank."""
    stacks = (getattr(m, name) for _, m in fused_experts(model) for name in expert_weights(m))
    return sum(len(stack) * sum(stack.shape[1:]) for stack in stacks)


def add_expert_adapters(model: nn.Module, rank: int, scale: float) -> list[str]:
    """Adapt all fused experts, and return the adapters' paths. Their weights are still random."""
    paths = []
    for path, module in fused_experts(model):
        module.add_module(_ADAPTERS, adapters := nn.ModuleDict())
        for name in expert_weights(module):
            count, *sizes = (stack := getattr(module, name)).shape
            inputs, outputs = sizes if module.is_transposed else sizes[::-1]
            with torch.device(stack.device):
                adapters[name] = ExpertAdapter(count, inputs, outputs, rank, scale)
            paths.append(f"{path}.{_ADAPTERS}.{name}")
    run_experts_in_turn(model)
    return paths


def run_experts_in_turn(model: nn.Module) -> None:
    """Make fused experts use a matrix at a time, or a compact stack would be widened whole."""
    for _, module in fused_experts(model):
        module.forward = partial(_forward, module)


def peft_path(path: str) -> str:
    """Rename an expert adapter as PEFT does, which wraps the module once for each stack."""
    inner = re.sub(rf"\.{_ADAPTERS}\.(gate_)?up_proj(?=\.|$)", ".base_layer", path)
    return inner.replace(f".{_ADAPTERS}.down_proj", "")


def adapted_weight(path: str) -> str:
    """Return the name of the weight that the adapter at `path` changes."""
    module, is_expert, name = path.rpartition(f".{_ADAPTERS}.")
    return f"{module}.{name}" if is_expert else f"{path}.weight"


def _forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    up, down = (_projection(experts, name) for name in expert_weights(experts))
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    chosen, order = top_k_index.flatten().sort(stable=True)
    numbers, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    inputs = hidden_states[order // top_k_index.shape[-1]].split(counts)
    outputs = torch.cat([down(activate(up(x, n)), n) for x, n in zip(inputs, numbers, strict=True)])
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, chosen)
    weighted = outputs[order.argsort()].view(*top_k_index.shape, -1) * top_k_weights.unsqueeze(-1)
    return weighted.sum(dim=1).to(hidden_states.dtype)


def _projection(experts: Any, name: str) -> Callable[[torch.Tensor, int], torch.Tensor]:
    stack, biases = getattr(experts, name), getattr(experts, f"{name}_bias", None)
    adapter = getattr(experts, _ADAPTERS)[name] if hasattr(experts, _ADAPTERS) else None
    factors = adapter.factors() if adapter else []

    def project(inputs: torch.Tensor, expert: int) -> torch.Tensor:
        weight = stack[expert].t() if experts.is_transposed else stack[expert]
        outputs = linear(inputs, weight, None if biases is None else biases[expert])
        if adapter is None:
            return outputs
        down, up = factors[expert]
        return outputs.add(linear(linear(inputs, down), up), alpha=adapter.scale)

    return project

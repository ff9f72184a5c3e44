"""LoRA on every linear layer in a model's blocks, through PEFT."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from peft import LoraConfig, LoraModel
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from hecopipe.core.errors import InputError
from hecopipe.core.seeds import derive_seed
from hecopipe.model.experts import add_expert_adapters, peft_path
from hecopipe.model.structure import ModelStructure, skeleton
from hecopipe.model.token_rows import add_token_rows
from hecopipe.schema.spec import TrainSpec

KEY_PREFIX = "base_model.model."
_ADAPTER = "default"
ALPHA_PER_RANK = 2
# Their kernels read out_proj's weight without calling the layer, so PEFT refuses to adapt it.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


class _CpuDropout(nn.Dropout):
    """Draws its masks on the CPU, so that workers with unlike devices get equal gradients."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs * super().forward(torch.ones(inputs.shape)).to(inputs)


def lora_targets(model: Any, structure: ModelStructure) -> list[str]:
    """Return the paths of the linear layers to adapt, among those whose weights are loaded."""
    return [
        path
        for path, module in model.named_modules()
        if structure.block_of(path) is not None
        and isinstance(module, nn.Linear | Conv1D)
        and isinstance(module.weight, nn.Parameter)
        and not (model.config.model_type in _MAMBAS and path.endswith(".out_proj"))
    ]


def lora_config(model: nn.Module, targets: list[str], spec: TrainSpec) -> LoraConfig:
    return LoraConfig(
        r=spec.rank,
        lora_alpha=ALPHA_PER_RANK * spec.rank,
        lora_dropout=spec.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.modules()),
        task_type="CAUSAL_LM",
    )


def add_lora(model: Any, structure: ModelStructure, spec: TrainSpec) -> LoraModel | None:
    """Freeze the model and adapt it in place. Return None if it holds no block."""
    model.requires_grad_(False)
    targets = lora_targets(model, structure)
    tuner = _adapt(model, targets, spec) if targets else None
    if spec.trains_experts:
        _initialize(model, add_expert_adapters(model, spec.rank, ALPHA_PER_RANK), spec.seed)
    add_token_rows(model, structure, spec.trained_tokens)
    return tuner


def _adapt(model: Any, targets: list[str], spec: TrainSpec) -> LoraModel:
    settings = lora_config(model, targets, spec)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the tied head, which a stage may not even hold
        tuner = LoraModel(model, settings, _ADAPTER)
    if settings.target_parameters:  # it took a mixture's plain layers for the fused experts
        raise InputError(
            f"LoRA on {model.config.model_type!r} needs PEFT 0.22 or later, and so Python 3.11: "
            "upgrade, or use --full"
        )
    for layer in map(
        model.get_submodule, targets if spec.lora_dropout and spec.must_be_lossless else ()
    ):
        layer.lora_dropout[_ADAPTER] = _CpuDropout(spec.lora_dropout)
    model.eval()
    _initialize(model, targets, spec.seed)
    return tuner


def adapter_paths(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if hasattr(module, "lora_A")]


def _initialize(model: Any, paths: list[str], seed: int) -> None:
    """Give these adapters their first weights, on the CPU if the model is on the meta device."""
    for path in paths:
        layer = model.get_submodule(path)
        down, up = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
        device = "cpu" if down.weight.is_meta else down.weight.device
        first = initial_lora_a(peft_path(path), down.weight.shape, seed)
        down.weight = nn.Parameter(first.to(device))
        up.weight = nn.Parameter(torch.zeros(up.weight.shape, device=device))


def adapter_skeleton(config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec) -> Any:
    """Return the whole model on the meta device, with real tensors for its adapters only."""
    add_lora(model := skeleton(config), structure, spec)
    return model


def set_dropout(model: nn.Module, *, on: bool) -> None:
    for path, module in model.named_modules():
        if path.endswith(".lora_dropout"):
            module.train(on)


def initial_lora_a(path: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Draw from PEFT's distribution, seeded by layer name so that the split does not matter."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora", path))
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def adapter_key(parameter: str) -> str:
    """Return a parameter's name in PEFT's adapter file."""
    return KEY_PREFIX + peft_path(parameter).replace(f".{_ADAPTER}.", ".")

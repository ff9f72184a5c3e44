"""Several LoRA adapters beside one stage's weights, of which a pass uses one or none."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

from hecopipe.core.errors import InputError
from hecopipe.model.compact import rows_of
from hecopipe.model.experts import add_expert_adapters
from hecopipe.model.lora import ALPHA_PER_RANK, adapter_key, lora_targets
from hecopipe.model.stored_changes import token_rows_key
from hecopipe.model.structure import ModelStructure
from hecopipe.model.token_rows import apply_token_rows, head_weight_in

TOKEN_IDS = "(trained tokens)"  # beside PEFT's tensors, whose file does not name those
_Factors = tuple[torch.Tensor, torch.Tensor]


class AdapterSet:
    """Adapters are numbered from 1. Number 0 is the base model."""

    def __init__(self, model: Any, structure: ModelStructure, device: torch.device) -> None:
        self._model, self._device, self._linears = model, device, lora_targets(model, structure)
        self._adapters: dict[int, dict[str, _Factors]] = {0: {}}
        self._blank_experts: dict[str, _Factors] = {}
        self._token_rows: dict[int, _Factors] = {}  # the tokens, and what is added to their rows
        self._structure, self._number = structure, 0

    def add(self, number: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Keep an adapter, whose tensors are named as in PEFT's file."""
        factors = {path: self._factors(path, tensors) for path in self._linears}
        if any(".base_layer.lora_A." in key for key in tensors):
            self._blank_experts = self._blank_experts or self._adapt_experts()
            factors |= {path: self._factors(path, tensors) for path in self._blank_experts}
        if TOKEN_IDS in tensors:
            self._add_token_rows(number, tensors)
        for path in self._linears if len(self._adapters) == 1 else ():
            self._model.get_submodule(path).register_forward_hook(partial(self._apply, path))
        self._adapters[number] = factors

    def use(self, number: int) -> None:
        if number == self._number:
            return
        factors, self._number = self._adapters[number], number
        for path, blank in self._blank_experts.items():
            for weight, values in zip(self._weights(path), factors.get(path, blank), strict=True):
                weight.data = values

    def _apply(
        self, path: str, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        if not self._number:
            return output
        down, up = self._adapters[self._number][path]
        return output.add(linear(linear(inputs[0], down), up), alpha=ALPHA_PER_RANK)

    def _factors(self, path: str, tensors: Mapping[str, torch.Tensor]) -> _Factors:
        down, up = (tensors.get(adapter_key(f"{path}.lora_{each}.weight")) for each in "AB")
        if down is None or up is None:
            raise InputError(f"the run's adapter has no {path}: give the run's model/ folder")
        return down.to(self._device, torch.float32), up.to(self._device, torch.float32)

    def _add_token_rows(self, number: int, tensors: Mapping[str, torch.Tensor]) -> None:
        model, structure = self._model, self._structure
        if (weight := head_weight_in(model, structure)) is None:
            return
        ids, rows = (
            tensors[key].to(self._device)
            for key in (TOKEN_IDS, token_rows_key(structure.head_owner))
        )
        if rows.shape != (len(ids), weight.shape[1]) or ids.max() >= len(weight):
            raise InputError("the run's trained tokens do not fit its base")
        if not self._token_rows:
            apply_token_rows(model, structure, lambda: self._token_rows.get(self._number))
        self._token_rows[number] = ids, rows - rows_of(weight, ids)

    def _adapt_experts(self) -> dict[str, _Factors]:
        blanks = {}
        for path in add_expert_adapters(self._model, 1, ALPHA_PER_RANK):
            down, up = (each.requires_grad_(False) for each in self._weights(path))
            blanks[path] = down.data, up.data.zero_()
        return blanks

    def _weights(self, path: str) -> list[torch.Tensor]:
        return [self._model.get_parameter(f"{path}.lora_{each}.default.weight") for each in "AB"]

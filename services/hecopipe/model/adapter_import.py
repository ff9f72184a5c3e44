"""Reading an exported adapter back as the tensors that a job trains."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.model.lora import adapter_key, adapter_skeleton
from hecopipe.model.stored_changes import token_rows_key
from hecopipe.model.structure import TOKEN_ROWS, ModelStructure
from hecopipe.model.token_rows import base_rows
from hecopipe.schema.spec import TrainSpec


def import_adapter(
    base: Path, config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec, path: Path
) -> dict[str, torch.Tensor]:
    """Return all trained tensors by name. Those that the adapter lacks have their first values.

    The adapter's own trained tokens must be the first of the spec's.
    """
    try:
        stored = load_file(path)
    except SafetensorError as error:
        raise InputError(f"the run's adapter cannot be read: {error}") from None
    named = adapter_skeleton(config, structure, spec).named_parameters()
    tensors = {name: each.detach() for name, each in named if each.requires_grad}
    for name, tensor in tensors.items():
        if name.endswith(TOKEN_ROWS):
            rows = stored.pop(token_rows_key(structure.head_owner), None)
            stored.pop(token_rows_key(structure.head_path), None)  # a tied head has a copy
            if rows is not None:
                tokens = spec.trained_tokens[: len(rows)]
                tensor[: len(rows)] = rows - base_rows(base, config, structure, tokens)
        elif (found := stored.get(adapter_key(name))) is not None and found.shape == tensor.shape:
            tensor.copy_(stored.pop(adapter_key(name)))
    if stored:
        raise InputError(f"the run's adapter does not fit its base, at {min(stored)[:200]}")
    return tensors

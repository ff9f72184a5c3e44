"""Training a few tokens' rows of the head beside a LoRA adapter.

A base model may have a chat template's markers in its vocabulary, and never have been trained on
them. Their rows are then alike, so no hidden state can pick out the end token, and no adapter on
the blocks can make the model stop. Each such token gets a trained vector that is added to its row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.model.compact import rows_of
from hecopipe.model.loading import load_segments
from hecopipe.model.structure import TOKEN_ROWS, ModelStructure
from hecopipe.schema.plan import Segment
from hecopipe.storage.weight_files import stored_form

_ALIKE = 0.25  # as a share of the median distance between a row and the mean row
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def find_untrained(
    folder: Path, config: PreTrainedConfig, structure: ModelStructure, tokens: Sequence[int]
) -> tuple[int, ...]:
    """Return those tokens whose row of the head is nearly another's, the mean row, or zero."""
    if not (tokens and structure.head_path):
        return ()
    weight, ids = _head_weight(folder, config, structure), torch.tensor(tokens)

    def blocks() -> Iterator[torch.Tensor]:
        starts = range(0, len(weight), _ROWS_AT_ONCE)
        return (rows_of(weight, slice(start, start + _ROWS_AT_ONCE)) for start in starts)

    rows = rows_of(weight, ids)
    mean = torch.stack([block.sum(0) for block in blocks()]).sum(0) / len(weight)
    spread = torch.cat([(block - mean).norm(dim=1) for block in blocks()]).median()
    distances = torch.cat([torch.cdist(rows, block) for block in blocks()], 1)
    to_zero_or_mean = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    distances[torch.arange(len(ids)), ids] = to_zero_or_mean
    return tuple(ids[distances.amin(1) < _ALIKE * spread].tolist())


def add_token_rows(model: Any, structure: ModelStructure, tokens: Sequence[int]) -> None:
    """Add the trained vectors, if this part of the model holds the head's weight."""
    if not tokens or (weight := head_weight_in(model, structure)) is None:
        return
    if max(tokens) >= len(weight):
        raise InputError(f"the model has no token {max(tokens)}: use IDs below {len(weight)}")
    device = torch.device("cpu") if weight.is_meta else weight.device
    ids, owner = torch.tensor(tokens, device=device), model.get_submodule(structure.head_owner)
    zeros = torch.zeros(len(ids), weight.shape[1], device=device)
    owner.register_parameter(TOKEN_ROWS, nn.Parameter(zeros))
    # It is looked up each time, since steps swap its versions.
    apply_token_rows(model, structure, lambda: (ids, owner.get_parameter(TOKEN_ROWS)))


def head_weight_in(model: Any, structure: ModelStructure) -> torch.Tensor | None:
    """Return the head's weight, or None if this part of the model does not hold it."""
    weight = model.get_submodule(structure.head_owner).weight
    return weight if isinstance(weight, nn.Parameter) else None


def apply_token_rows(
    model: Any, structure: ModelStructure, current: Callable[[], Sequence[torch.Tensor] | None]
) -> None:
    """Make each pass add vectors to some rows. `current` returns the tokens and those vectors."""
    owner, head = map(model.get_submodule, (structure.head_owner, structure.head_path))

    def add_to_logits(_: nn.Module, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> None:
        if found := current():
            ids, rows = found
            logits.index_add_(-1, ids, (inputs[0] @ rows.T).to(logits.dtype))

    def add_to_embeddings(
        _: nn.Module, inputs: tuple[torch.Tensor], embeddings: torch.Tensor
    ) -> torch.Tensor:
        if not (found := current()):
            return embeddings
        ids, rows = found
        chosen = (inputs[0].unsqueeze(-1) == ids).to(rows.dtype)
        return embeddings + chosen @ rows * getattr(owner, "embed_scale", 1.0)

    head.register_forward_hook(add_to_logits)
    if owner is not head:
        owner.register_forward_hook(add_to_embeddings)


@torch.no_grad()
def base_rows(
    folder: Path, config: PreTrainedConfig, structure: ModelStructure, tokens: Sequence[int]
) -> torch.Tensor:
    """Return those tokens' rows of the head, as they were before training."""
    return rows_of(_head_weight(folder, config, structure), torch.tensor(tokens))


def _head_weight(folder: Path, config: PreTrainedConfig, structure: ModelStructure) -> torch.Tensor:
    head, cpu = Segment("", structure.blocks, structure.blocks, head=True), torch.device("cpu")
    model = load_segments(folder, config, structure, [head], cpu, stored_form(folder))
    weight: torch.Tensor = model.get_submodule(structure.head_path).weight
    return weight

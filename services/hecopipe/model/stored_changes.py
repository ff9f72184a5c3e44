"""Finding the stored tensors that each adapter changes.

A file's tensors need not be the modules' weights: names differ, and experts may be stored apart.
So a probe of each weight, whose values are their own positions, is converted as it would be saved.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from hecopipe.core.errors import InputError
from hecopipe.model.experts import adapted_weight, peft_path
from hecopipe.model.lora import KEY_PREFIX, adapter_paths, adapter_skeleton
from hecopipe.model.merging import Change
from hecopipe.model.structure import ModelStructure, skeleton
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.bitsandbytes import split_four_bit
from hecopipe.storage.weight_files import stored_tensors

_COLUMNS = 3  # of a probe, which need not be as wide as its weight

Shapes = dict[str, tuple[str, Sequence[int]]]  # each stored name and shape, by its `_ending`


def token_rows_key(path: str) -> str:
    """Return PEFT's key for a module's trained rows. It holds the rows, in spite of its name."""
    return f"{KEY_PREFIX}{path}.token_adapter.trainable_tokens_delta"


def find_changes(
    base: Path, config: PreTrainedConfig, structure: ModelStructure, spec: TrainSpec
) -> tuple[Change, ...]:
    """Return what merging changes, or raise `InputError` if the files' layout does not allow it."""
    plain, four_bit = split_four_bit(t for t in stored_tensors(base) if structure.is_text(t.name))
    named = [(t.name, t.shape) for t in plain] + [(w.name, w.shape) for w in four_bit]
    stored, model = {_ending(name): (name, shape) for name, shape in named}, skeleton(config)
    paths = adapter_paths(adapter_skeleton(config, structure, spec))
    changes = [change for path in paths for change in _changes_by(path, model, stored)]
    if spec.trained_tokens:
        weights = {f"{path}.weight" for path in (structure.head_owner, structure.head_path)}
        saved = revert_weight_conversion(model, dict.fromkeys(weights, torch.empty(0)))
        key, endings = token_rows_key(structure.head_owner), map(_ending, (*saved, *weights))
        if not (found := stored.keys() & endings):
            raise _cannot_merge(min(weights))
        changes += [Change(stored[e][0], key, tokens=spec.trained_tokens) for e in sorted(found)]
    return tuple(changes)


def _changes_by(path: str, model: Any, stored: Shapes) -> Iterator[Change]:
    weight = model.get_parameter(name := adapted_weight(path))
    module = model.get_submodule(name.rpartition(".")[0])
    # GPT-2's layers, and some experts, have their weights as (inputs, outputs).
    is_transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
    *stacked, height, width = weight.shape
    probe = torch.arange(weight.numel() // width * _COLUMNS).view(*stacked, height, _COLUMNS)
    adapter, experts = KEY_PREFIX + peft_path(path), stacked[0] if stacked else 1
    saved = revert_weight_conversion(model, {name: probe})
    for parts in (saved, {name: probe}, {name: probe.transpose(-1, -2)}):
        placed = [_place(part, width, stored.get(_ending(key))) for key, part in parts.items()]
        if all(placed):
            for tensor, first_row, is_turned in filter(None, placed):
                if is_turned and height == width:  # transformers turns some only if they must be
                    raise _cannot_merge(name)
                yield Change(tensor, adapter, experts, first_row, is_transposed != is_turned)
            return
    raise _cannot_merge(name)


def _place(
    part: torch.Tensor, width: int, stored: tuple[str, Sequence[int]] | None
) -> tuple[str, int, bool] | None:
    """Return the stored name, the first of its rows, and whether it is the weight transposed."""
    first = int(part.flatten()[0])
    for is_turned in (False, True) if stored and part.ndim > 1 else ():
        rows = part.transpose(-1, -2) if is_turned else part
        shape = [*rows.shape[:-2], *(rows.shape[-2], width)[:: -1 if is_turned else 1]]
        is_run = torch.equal(rows.flatten(), torch.arange(first, first + part.numel()))
        if stored and is_run and rows.shape[-1] == _COLUMNS and list(stored[1]) == shape:
            return None if is_turned and first else (stored[0], first // _COLUMNS, is_turned)
    return None


def _ending(name: str) -> str:
    """Return a name from its block's number on, or else its last two parts. Prefixes vary."""
    in_block = re.search(r"\.\d+\..*", name)
    return in_block[0] if in_block else ".".join(name.split(".")[-2:])


def _cannot_merge(name: str) -> InputError:
    return InputError(
        f"the model's files lack the weight {name}, or hold it in a form that an adapter cannot "
        "be merged into: download the model again, or use --full"
    )

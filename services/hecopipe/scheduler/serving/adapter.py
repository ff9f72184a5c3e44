"""Splitting a run's LoRA adapter, so that each stage is sent only the tensors of its blocks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hecopipe.core.errors import InputError
from hecopipe.inference.adapters import TOKEN_IDS
from hecopipe.model.lora import KEY_PREFIX
from hecopipe.model.structure import ModelStructure
from hecopipe.schema.plan import Segment
from hecopipe.storage.files import FileRef


class AdapterParts:
    def __init__(
        self, whole: Path, tokens: Sequence[int], structure: ModelStructure, folder: Path
    ) -> None:
        self._whole, self._structure, self._folder = whole, structure, folder
        self._tokens = {TOKEN_IDS: torch.tensor(tokens)} if tokens else {}

    def of(self, segment: Segment) -> tuple[FileRef, Path]:
        # Any stage may hold the head's weight, and the few rows for it are in no block.
        wanted, block_of = {*range(segment.start, segment.end), None}, self._structure.block_of
        try:
            with safe_open(self._whole, "pt") as file:
                keys = file.keys()
                held = (key for key in keys if block_of(key.removeprefix(KEY_PREFIX)) in wanted)
                own = {key: file.get_tensor(key) for key in held}
        except SafetensorError as error:
            raise InputError(f"the run's adapter cannot be read: {error}") from None
        save_file(
            own | self._tokens, path := self._folder / f"adapter-{segment.start}-{segment.end}"
        )
        return FileRef.of(path), path
